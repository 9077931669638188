// The main loop for weight-only formats. Packed weights are decoded to bf16 in registers, between shared memory
// and the tensor cores. WIDENING is 2 for 8-bit weights and 4 for 4-bit ones: one slice of packed weights goes with
// that many slices of tokens.
//
// A part is 64 rows by 64 elements: wgmma's register operand for four steps. Each row has one 32-bit word of scales for
// every two parts. The format's decode.cuh defines:
//   u32 decode_pair(u32 packed)     Two neighbouring elements, from the low bits of `packed`, as bf16x2.
//   bool has_rare_scale(u32 word)   Whether a word of scales needs the slow path of scale_part.
//   void scale_part(Part& part, const u32 (&words)[2], int half, bool rare)
//                                   Scales the first or second part of a word. words[i % 2] goes with part[step][i].
#pragma once
#include "mainloop.cuh"

constexpr int STAGE_WORDS = SLICES * WIDENING / 2;  // of each row's scales
constexpr int OWN_WORDS = STAGE_WORDS / K_SHARERS;
static_assert(STAGE_WORDS % K_SHARERS == 0, "each consumer takes whole words of scales");

using Part = u32[STEPS][4];  // odd registers belong to a thread's lower row

DEVICE u32 mul_bf16x2(u32 pair, u32 factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

DEVICE u32 broadcast_half(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

#include "decode.cuh"  // from the format's folder in dispatch/formats/

// Decodes part `index` of a swizzled slice. `row` is the address of the thread's upper row in that slice.
DEVICE void decode_part(Part& part, u32 row, int index) {
  constexpr int PAIR_BYTES = 4 / WIDENING;
  const int lane = threadIdx.x % 32;
  const u32 start = row + lane / 4 * 16 + lane % 4 * PAIR_BYTES ^ 32 * index * PAIR_BYTES;
  UNROLLED for (int i = 0; i < 4 * STEPS; ++i) {
    const int offset = i / 2 * 4 * PAIR_BYTES;
    const u32 address = (start ^ offset / 16 * 16) + offset % 16 + i % 2 * 8 * SLICE_BYTES;
    part[i / 4][i % 4] = decode_pair(load_shared_bytes<PAIR_BYTES>(address));
  }
}

// The scales of one thread's rows, read a stage before they are needed. The four lanes of a row take a word each.
struct GroupScales {
  static constexpr int HELD = (OWN_WORDS + 3) / 4;

  const u32* rows[2 * BANDS];
  int word, last;
  u32 now[2 * BANDS][HELD], next[2 * BANDS][HELD];
  bool rare;

  DEVICE GroupScales(const Params& p, int first_row, int first_word)
      : word(first_word + threadIdx.x % 4 % OWN_WORDS), last(p.k_bytes / (256 / WIDENING) - 1) {
    UNROLLED for (int i = 0; i < 2 * BANDS; ++i) {
      const i64 row = min(first_row + i / 2 * 64 + i % 2 * 8, p.n - 1);
      rows[i] = reinterpret_cast<const u32*>(p.scale_w) + row * (p.scale_w_step / 4);
    }
    fetch();
  }

  DEVICE void fetch() {
    UNROLLED for (int i = 0; i < 2 * BANDS; ++i)
      UNROLLED for (int j = 0; j < HELD; ++j) next[i][j] = load_global(rows[i] + u32(min(word + 4 * j, last)));
    word += STAGE_WORDS;
  }

  DEVICE void advance() {
    rare = false;
    UNROLLED for (int i = 0; i < 2 * BANDS; ++i)
      UNROLLED for (int j = 0; j < HELD; ++j) rare |= has_rare_scale(now[i][j] = next[i][j]);
    rare = __any_sync(~0u, rare);
    fetch();
  }

  DEVICE u32 of(int row, int index) const {
    return OWN_WORDS == 1 ? now[row][0] : __shfl_sync(~0u, now[row][index / 4], index % 4, 4);
  }
};

// One part is decoded while the one before is multiplied.
template <typename Tile>
DEVICE void Mainloop::accumulate_decoded(Accumulators& accum, const Tile& tile) {
  const int first_row = member * BANDS * 64 + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  grid_dependency_wait();
  GroupScales scales(p, tile.n + first_row, coord.first_k_tile(p) * STAGE_WORDS + k_share * OWN_WORDS);
  Part parts[2];
  int previous = -1;
  ROLLED for (int left = coord.k_tiles(p); left; --left, previous = at.stage, advance()) {
    u32 words[BANDS][2];
    scales.advance();
    shared.full(at.stage).wait(at.parity);
    UNROLLED for (int i = 0; i < 2 * OWN_WORDS * BANDS; ++i) {
      const int band = i % BANDS, own = i / BANDS;
      const u32 along = 2 * OWN_WORDS * k_share + own, slice = along / WIDENING, index = along % WIDENING;
      Part& part = parts[i % 2];
      if (own % 2 == 0)
        UNROLLED for (int row = 0; row < 2; ++row) words[band][row] = scales.of(2 * band + row, own / 2);
      decode_part(part, shared.slice(at.stage, slice) + (first_row + 64 * band) * SLICE_BYTES, index);
      scale_part(part, words[band], own % 2, scales.rare);
      wgmma_fence();
      UNROLLED for (int j = 0; j < STEPS; ++j)
        UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk) {
          const u32 offset = (index * TILE_Q + chunk * MMA_N) * SLICE_BYTES + 32 * j;
          const u64 tokens = descriptor(start_q + slice * slice_step() + offset / 16);
          wgmma(accum[band] + chunk * MMA_N / 2, part[j], tokens, previous >= 0 || own || j);
        }
      wgmma_commit();
      wgmma_wait<1>();
      if (!i && previous >= 0) release(previous);
    }
  }
  pass_turn();
  wgmma_wait<0>();
  release(previous);
  UNROLLED for (int band = 0; band < BANDS; ++band) pin<TILE_Q / 2>(accum[band]);
}

// The first warpgroup adds up the others' accumulators for their shares of K, in a fixed order.
DEVICE void gather_shares(const Params& p, Accumulators& accum, int k_share, bool again) {
  constexpr int QUADS = BANDS * TILE_Q / 8, SHARE_BYTES = QUADS * 128 * 16;
  const auto address = [&](int share, int quad) {
    return Shared{p}.biases() - share * SHARE_BYTES + 16 * (128 * quad + threadIdx.x % 128);
  };
  const auto own = [&](int quad) { return accum[quad / (TILE_Q / 8)] + quad % (TILE_Q / 8) * 4; };
  if (again) named_sync(0, 128 * CONSUMERS);
  if (k_share) UNROLLED for (int quad = 0; quad < QUADS; ++quad) store_shared4(address(k_share, quad), own(quad));
  named_sync(0, 128 * CONSUMERS);
  if (!k_share)
    UNROLLED for (int i = 0; i < (K_SHARERS - 1) * QUADS; ++i) {
      const float4 part = load_shared4(address(1 + i / QUADS, i % QUADS));
      float* total = own(i % QUADS);
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
}
