// The weight-only main loop's reader of swizzled MXFP4 weights. One 16-byte load gives a thread its elements for four
// wgmmas, and one word their scales.
#pragma once
#include "e2m1.cuh"
#include "swizzled_layout.cuh"

// Pair `i` of a word, as `_FIELDS` in swizzle.py places it.
DEVICE u32 pair_of(u32 word, int i) {
  if (i < 3) return word << 3 * i & CODES;
  return (word << 1 & SIGNS) | (word >> 3 & 0x180 * BOTH_HALVES) | (word >> 7 & 0x40 * BOTH_HALVES);
}

// Returns its argument, which the compiler would otherwise work out again in every stage. The whole warp must call it.
DEVICE u32 kept_in_register(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

struct WeightReader {
  static constexpr bool READS_DEVICE_MEMORY = false;

  struct Held {};

  u32 words_at, scales_at[BANDS];  // within a slice, for its first part, after TMA's 128-byte swizzle

  DEVICE WeightReader(const Mainloop& loop, u32 row) {
    const u32 lane = threadIdx.x % 32, in_tile = loop.member * BANDS * 64 + threadIdx.x % 128 / 32 * 16;
    const u32 line = in_tile / ROWS_IN_LINE + lane / 8;
    words_at = kept_in_register(line * SLICE_BYTES + 16 * (lane % 8 ^ line % 8));
    UNROLLED for (int band = 0; band < BANDS; ++band) {
      const u32 in_boxes = (row - in_tile) % SCALE_ROWS + in_tile + 64 * band, scale_line = in_boxes / 16 % SCALE_LINES;
      const u32 column = in_boxes / 128 % 2 * 32 + in_boxes % 8 * 4;
      const u32 box = SCALES_AT + in_boxes / SCALE_ROWS * SCALE_BOX_BYTES;
      scales_at[band] = kept_in_register(box + scale_line * SLICE_BYTES + (column ^ 16 * scale_line));
    }
  }

  DEVICE static void before_stage() {}

  DEVICE void decode(Part& part, Held&, const Mainloop& loop, int, PartCoord at) const {
    const u32 slice = loop.shared.slice(loop.at.stage, at.slice), band = at.band * 64 / ROWS_IN_LINE * SLICE_BYTES;
    const uint4 loaded = load_shared_words(slice + words_at + at.index * PART_BOX_BYTES + band);
    const u32 words[STEPS] = {loaded.x, loaded.y, loaded.z, loaded.w};
    // The low half is for the first 32 of K. In each half, the upper row's scale is the low byte.
    const u32 scales = load_shared_bytes<4>(slice + (scales_at[at.band] ^ 64 * at.index));
    const u32 factors[2] = {factors_of(scales << 7), factors_of(scales >> 1)};
    UNROLLED for (int step = 0; step < STEPS; ++step)
      UNROLLED for (int i = 0; i < 4; ++i)
        part[step][i] = mul_bf16x2(pair_of(words[step], i), broadcast_half(factors[i % 2], step / 2));
  }

  DEVICE static void finish(Accumulators& accum) {
    UNROLLED for (int band = 0; band < BANDS; ++band)
      UNROLLED for (int i = 0; i < TILE_Q / 2; ++i) accum[band][i] *= DECODED_TO_TRUE;
  }
};
