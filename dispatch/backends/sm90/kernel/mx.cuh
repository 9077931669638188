// MX weights to bf16, on the way from the ring to the tensor cores. WIDENING is 2 for e4m3 and 4 for e2m1.
#pragma once
#include "mainloop.cuh"

constexpr u32 TWO_EXPONENTS = 0x00800080;

// 2^(byte - 127), twice in bf16. Byte 0 is a subnormal and byte 255 is NaN, and the same mantissa bit makes both.
DEVICE u32 powers(u32 byte) { return byte * TWO_EXPONENTS | ((byte + 1) & 0xfe ? 0 : TWO_EXPONENTS / 2); }

DEVICE u32 times(u32 pair, u32 factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

// Two neighbouring elements in bf16. An e2m1's exponent and mantissa go to the low end of bf16's exponent, so it
// comes out 2^126 too small.
DEVICE u32 widen_pair(u32 address) {
  if constexpr (WIDENING == 2) {
    u16 packed;
    u32 halves;
    asm volatile("ld.shared.u16 %0, [%1];" : "=h"(packed) : "r"(address));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(packed));
    return pack<false>(widen<true>(halves), widen<true>(halves >> 16));
  } else {
    u32 packed;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(packed) : "r"(address));
    return (packed * 0x00040040 & 0x01c001c0) | (packed * 0x01001000 & 0x80008000);
  }
}

// One thread's share of 16 rows by 64 elements: wgmma's register operand for four steps. `row` is the address of
// its upper row in a swizzled slice, `part` counts within the slice, and `words` hold the scales of its two rows.
DEVICE void widen_part(u32 (&steps)[STEPS][4], u32 row, int part, const u32 (&words)[2]) {
  constexpr int PAIR_BYTES = 4 / WIDENING;
  const int lane = threadIdx.x % 32;
  const auto byte = [&](int step, int i) { return __byte_perm(words[i % 2], 0, 0x4440 + part % 2 * 2 + step / 2); };
  UNROLLED for (int step = 0; step < STEPS; ++step)
    UNROLLED for (int i = 0; i < 4; ++i) {
      const int offset = (32 * part + 8 * step + i / 2 * 4) * PAIR_BYTES;
      const u32 piece = row + (offset / 16 ^ lane / 4) * 16 + lane % 4 * PAIR_BYTES;
      steps[step][i] = widen_pair(piece + offset % 16 + i % 2 * 8 * SLICE_BYTES);
    }
  // Scales up to 1, which real weights have, leave room to fold the 2^126 into them.
  const bool folded = WIDENING == 4 && !__any_sync(~0u, (words[0] | words[1]) & 0x80808080);
  if (folded) {
    UNROLLED for (int i = 0; i < 4 * STEPS; ++i)
      steps[i / 4][i % 4] = times(steps[i / 4][i % 4], (byte(i / 4, i) + 126) * TWO_EXPONENTS);
  } else {
    UNROLLED for (int i = 0; i < 4 * STEPS; ++i) {
      u32& pair = steps[i / 4][i % 4];
      pair = times(WIDENING == 4 ? times(pair, 253 * TWO_EXPONENTS) : pair, powers(byte(i / 4, i)));
    }
  }
}

// Neighbouring lanes take neighbouring words of a row, since the sectors that a copy touches set its cost.
DEVICE void copy_mx_scales(const Params& p, const Tiles& tile, u32 to, int k_tile, int lane) {
  constexpr int WORDS = SLICES * WIDENING / 2;
  const int last = p.k_bytes / (256 / WIDENING) - 1;
  UNROLLED for (int i = lane; i - lane < WORDS * TILE_N; i += 32) {
    const float* row = p.scale_w + i64(min(tile.n + i / WORDS, p.n - 1)) * (p.scale_w_step / 4);
    copy_word(to + 4 * (i % WORDS * TILE_N + i / WORDS), row + min(k_tile * WORDS + i % WORDS, last));
  }
}

// The weights pass through registers, 64 elements of K at a time: one set is filled while the other is multiplied.
DEVICE void Mainloop::accumulate_widened(Sums& sums) {
  const int first_row = member * BANDS * 64 + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  bool started = false;
  ROLLED for (int left = place.k_tiles(p); left; --left, advance(), started = true) {
    shared.full(at.stage).wait(at.parity);
    u32 weights[2][STEPS][4];
    UNROLLED for (int i = 0; i < SLICES * WIDENING * BANDS; ++i) {
      const int band = i % BANDS, part = i / BANDS % WIDENING, slice = i / BANDS / WIDENING, row = first_row + 64 * band;
      const u32 scales = shared.block_scales(at.stage, slice) + 4 * (part / 2 * TILE_N + row);
      const u32 words[2] = {__float_as_uint(load_shared(scales)), __float_as_uint(load_shared(scales + 32))};
      widen_part(weights[i % 2], shared.slice(at.stage, slice) + row * SLICE_BYTES, part, words);
      begin_wgmmas();
      UNROLLED for (int j = 0; j < STEPS; ++j)
        UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk) {
          const int offset = (part * TILE_Q + chunk * MMA_N) * SLICE_BYTES + 32 * j;
          wgmma(sums[band] + chunk * MMA_N / 2, weights[i % 2][j], descriptor(start_q + slice * slice_step() + offset / 16),
                started || i >= BANDS || j);
        }
      commit_wgmmas();
      wait_for_wgmmas<1>();
    }
    wait_for_wgmmas<0>();
    __syncwarp();
    release(at.stage);
  }
  pass_turn();
  UNROLLED for (int band = 0; band < BANDS; ++band) pin<TILE_Q / 2>(sums[band]);
}
