// Decoding int4 experts with the dense kernel's decode step, for marlin_weights.cuh.
//
// That step expects a byte to hold two rows' codes for one half of a wgmma's K. Here a byte holds one row's codes for
// both halves. So each row has a decoder of its own, which is given that row's scale twice. The compiler drops the
// half of each decoder's work that is for the other row's bytes.
#pragma once
#include "decode.cuh"  // from dispatch/formats/int4/

// Returns -scale * zero point for both rows, as the decode step takes them. Humming keeps their zero points in one
// byte. Marlin keeps them 16 bits apart, in a word that has those of all four atoms.
DEVICE u32 offsets_of(u32 scales, u32 stored) {
  constexpr u32 UNITS = twice(two_to_the(FP16 ? 10 : 7));  // the last bit of this float counts 1
  const u32 spread = MARLIN_ZERO_POINTS ? stored >> 4 * atom_of(threadIdx.x % 32 / 8) : stored * 0x1001;
  return multiply(scales, multiply_add(spread & twice(15) | UNITS, twice(MINUS | two_to_the(0)), UNITS));
}

struct RowsDecoder {
  PartDecoder decoders[2];

  template <typename Stored>
  DEVICE void decode(Part& part, const Stored& stored, int index) {
    UNROLLED for (int row = 0; row < 2; ++row) {
      PackedPart packed;
      UNROLLED for (int step = 0; step < STEPS; ++step) packed.codes[step] = stored.codes[step];
      UNROLLED for (int i = 0; i < PART_GROUPS; ++i) {
        packed.scales[i] = broadcast_half(stored.scales[i], row);
        packed.offsets[i] = ZERO_POINTS ? broadcast_half(offsets_of(stored.scales[i], stored.zero_points[i]), row) : 0;
      }
      Part decoded;
      decoders[row].decode(decoded, packed, index);
      UNROLLED for (int step = 0; step < STEPS; ++step)
        UNROLLED for (int half = 0; half < 2; ++half) part[step][2 * half + row] = decoded[step][2 * row + half];
    }
  }
};
