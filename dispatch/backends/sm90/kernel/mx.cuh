// MX weights to bf16, on the way from the ring to the tensor cores. WIDENING is 2 for e4m3 and 4 for e2m1.
#pragma once
#include "mainloop.cuh"

// The scale 2^(byte - 127) in the form that `widen_pair` multiplies by: a float for e4m3, and two bf16 for e2m1.
// Byte 0 is a subnormal and byte 255 is NaN, and the same mantissa bit makes both.
DEVICE u32 mx_scale(u32 byte) {
  constexpr u32 ONE = WIDENING == 2 ? 0x00800000 : 0x00800080;
  return byte * ONE | ((byte + 1) & 0xfe ? 0 : ONE / 2);
}

DEVICE u32 times(u32 pair, u32 factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

// Two neighbouring elements at `address`, scaled.
DEVICE u32 widen_pair(u32 address, u32 scale) {
  if constexpr (WIDENING == 2) {
    u16 packed;
    u32 halves;
    asm volatile("ld.shared.u16 %0, [%1];" : "=h"(packed) : "r"(address));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(packed));
    return pack<false>(widen<true>(halves) * __uint_as_float(scale), widen<true>(halves >> 16) * __uint_as_float(scale));
  } else {
    u32 packed;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(packed) : "r"(address));
    // Each nibble's exponent and mantissa go to the low end of bf16's exponent, which reads as the value times 2^-126.
    const u32 small = (packed * 0x00040040 & 0x01c001c0) | (packed * 0x01001000 & 0x80008000);
    return times(times(small, 0x7e807e80), scale);
  }
}

// One thread's share of 16 rows by 32 elements: wgmma's register operand for two steps.
// `row` is the address of its upper row in a swizzled slice, and `block` counts scale blocks within the slice.
DEVICE void widen_block(u32 (&steps)[2][4], u32 row, int block, const u32 (&scale_words)[2]) {
  constexpr int PAIR_BYTES = 4 / WIDENING;
  const int lane = threadIdx.x % 32;
  UNROLLED for (int h = 0; h < 2; ++h) {
    const u32 scale = mx_scale(scale_words[h] >> block % 4 * 8 & 0xff);
    UNROLLED for (int i = 0; i < 4; ++i) {
      const int byte = (16 * block + 4 * i) * PAIR_BYTES;
      const u32 piece = row + (byte / 16 ^ lane / 4) * 16 + lane % 4 * PAIR_BYTES;
      steps[i / 2][i % 2 * 2 + h] = widen_pair(piece + byte % 16 + h * 8 * SLICE_BYTES, scale);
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
  const Shared shared{p};
  const int first_row = member * BANDS * 64 + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  bool started = false;
  ROLLED for (int left = place.k_tiles(p); left; --left, at.advance(p), started = true) {
    shared.full(at.stage).wait(at.parity);
    u32 weights[2][2][2][4];
    UNROLLED for (int i = 0; i < SLICES * WIDENING * BANDS; ++i) {
      const int band = i % BANDS, part = i / BANDS % WIDENING, slice = i / BANDS / WIDENING, row = first_row + 64 * band;
      const u32 scales = shared.block_scales(at.stage, slice) + 4 * (part / 2 * TILE_N + row);
      const u32 words[2] = {__float_as_uint(load_shared(scales)), __float_as_uint(load_shared(scales + 32))};
      UNROLLED for (int j = 0; j < 2; ++j)
        widen_block(weights[i % 2][j], shared.slice(at.stage, slice) + row * SLICE_BYTES, 2 * part + j, words);
      begin_wgmmas();
      UNROLLED for (int j = 0; j < STEPS; ++j)
        UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk) {
          const int offset = p.q_offset + (part * TILE_Q + chunk * MMA_N) * SLICE_BYTES + 32 * j;
          wgmma(sums[band] + chunk * MMA_N / 2, weights[i % 2][j / 2][j % 2], descriptor(slice_start(slice) + offset / 16),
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
