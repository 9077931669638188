// The weight-only main loop's reader of swizzled MXFP4 weights. One 16-byte load gives a thread its elements for four
// wgmmas, and one word their scales.
//
// Shifts and masks put an e2m1 at the low end of a bf16's exponent, where it is 2^126 too small. One multiplication
// applies its scale and 2^62, and the accumulators make up the other 2^64. So a weight is exact if its scale is from
// 2^-68 to 2^65. A larger scale, and the one for NaN, gives an infinite factor, so that the result is not finite.
#pragma once
#include "swizzled_layout.cuh"

constexpr u32 BOTH_HALVES = 0x10001;
constexpr u32 SIGNS = 0x8000 * BOTH_HALVES, EXPONENTS = 0x7f80 * BOTH_HALVES, CODES = 0x81c0 * BOTH_HALVES;
constexpr u32 SCALE_BOOST = (127 + 62 << 7) * BOTH_HALVES;
constexpr float DECODED_TO_TRUE = 0x1p64f;

// A part that is loaded a turn early is decoded between the wgmmas of the one before, which takes more registers.
constexpr bool LOADS_AHEAD = CONSUMERS <= 2 && BANDS * TILE_Q <= 128;

DEVICE u32 mul_bf16x2(u32 pair, u32 factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

// Pair `i` of a word, as `_FIELDS` in swizzle.py places it.
DEVICE u32 pair_of(u32 word, int i) {
  if (i < 3) return word << 3 * i & CODES;
  return (word << 1 & SIGNS) | (word >> 3 & 0x180 * BOTH_HALVES) | (word >> 7 & 0x40 * BOTH_HALVES);
}

struct WeightReader {
  static constexpr bool READS_DEVICE_MEMORY = false;

  struct Packed {
    uint4 words;
    u32 scales;  // for the first 32 of K in the low half; in each half, the upper row's is the low byte
  };

  struct Held {
    Packed next;
  };

  u32 words_at, scales_at[BANDS];  // within a slice, for its first part, after TMA's 128-byte swizzle

  DEVICE WeightReader(const Mainloop& loop, u32 row) {
    const u32 lane = threadIdx.x % 32, in_tile = loop.member * BANDS * 64 + threadIdx.x % 128 / 32 * 16;
    const u32 line = in_tile / ROWS_IN_LINE + lane / 8;
    words_at = line * SLICE_BYTES + 16 * (lane % 8 ^ line % 8);
    UNROLLED for (int band = 0; band < BANDS; ++band) {
      const u32 in_boxes = (row - in_tile) % SCALE_ROWS + in_tile + 64 * band, scale_line = in_boxes / 16 % SCALE_LINES;
      const u32 column = in_boxes / 128 % 2 * 32 + in_boxes % 8 * 4;
      scales_at[band] =
          SCALES_AT + in_boxes / SCALE_ROWS * SCALE_BOX_BYTES + scale_line * SLICE_BYTES + (column ^ 16 * scale_line);
    }
  }

  DEVICE static void before_stage() {}

  DEVICE Packed load(const Mainloop& loop, int turn) const {
    const PartCoord at(turn, 0);
    const u32 slice = loop.shared.slice(loop.at.stage, at.slice);
    return {load_shared_words(slice + words_at + at.index * PART_BOX_BYTES + at.band * 64 / ROWS_IN_LINE * SLICE_BYTES),
            load_shared_bytes<4>(slice + (scales_at[at.band] ^ 64 * at.index))};
  }

  DEVICE void decode(Part& part, Held& held, const Mainloop& loop, int, PartCoord at) const {
    const Packed packed = LOADS_AHEAD && at.turn ? held.next : load(loop, at.turn);
    if (LOADS_AHEAD && at.turn + 1 < TURNS) held.next = load(loop, at.turn + 1);
    const u32 words[STEPS] = {packed.words.x, packed.words.y, packed.words.z, packed.words.w};
    const u32 factors[2] = {mul_bf16x2(packed.scales << 7 & EXPONENTS, SCALE_BOOST),
                            mul_bf16x2(packed.scales >> 1 & EXPONENTS, SCALE_BOOST)};
    UNROLLED for (int step = 0; step < STEPS; ++step)
      UNROLLED for (int i = 0; i < 4; ++i)
        part[step][i] = mul_bf16x2(pair_of(words[step], i), broadcast_half(factors[i % 2], step / 2));
  }

  DEVICE static void finish(Accumulators& accum) {
    UNROLLED for (int band = 0; band < BANDS; ++band)
      UNROLLED for (int i = 0; i < TILE_Q / 2; ++i) accum[band][i] *= DECODED_TO_TRUE;
  }
};
