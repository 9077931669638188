// The GEMM kernel's decode step for int4. repacked_weights.cuh includes it, and packing.py describes an atom.
//
// Every weight comes out as (code - zero point) * scale, rounded once. No code is converted: a mask leaves it in a
// float's mantissa, and a multiply-add takes it from there. The lower row's codes sit four bits above the upper row's.
// In Marlin's layout it is the second half of a step's K that does, and a group's offsets are its zero points.
#pragma once

constexpr int PART_GROUPS = GROUP_SIZE == 32 ? 2 : 1;

// Two 16-bit floats: one for the upper row, and one for the lower.
DEVICE constexpr u32 for_rows(u32 upper, u32 lower) { return upper | lower << 16; }
DEVICE constexpr u32 twice(u32 bits) { return for_rows(bits, bits); }
DEVICE constexpr u32 two_to_the(int exponent) { return FP16 ? exponent + 15 << 10 : exponent + 127 << 7; }
constexpr u32 MINUS = 0x8000;

// In fp16 a masked code gets the exponent of 1024, where the last bit counts 1. In bf16 it gets none, and is a multiple
// of the smallest subnormal, 2^-133. No bf16 factor can undo all of that, so the accumulators undo the rest.
constexpr u32 EXPONENTS = FP16 ? twice(two_to_the(10)) : 0;
constexpr bool ONE_STEP = !FP16 && !ZERO_POINTS;  // 8 * scale is exact, so one multiply-add gives the weight
constexpr int BOOST = FP16 ? 0 : ONE_STEP ? 101 : 127;
constexpr float DECODED_TO_TRUE = FP16 ? 1 : 1ull << 133 - BOOST;

// A constant for each of the two rows, given its values for a code in a byte's low four bits and in its high four.
// Only in Marlin's layout does that depend on the half of a step's K.
constexpr int HALVES = 1 + MARLIN;
DEVICE constexpr u32 by_nibble(u32 low, u32 high, int half) {
  return MARLIN ? twice(half ? high : low) : for_rows(low, high);
}
DEVICE constexpr u32 code_factors(int half) { return by_nibble(two_to_the(BOOST), two_to_the(BOOST - 4), half); }

DEVICE u32 multiply(u32 a, u32 b) {
  if constexpr (FP16)
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  if constexpr (FP16)
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (word & mask) | EXPONENTS. Left to the compiler, two constants would take two instructions.
DEVICE u32 masked(u32 word, u32 mask) {
  if constexpr (!FP16) return word & mask;
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(EXPONENTS));
  return word;
}

// The zero point of one row, in the low bits. An offset is -scale * zero point to within 2^-8 of itself, so rounding
// their quotient is exact. A scale of 0 gives any value, which does no harm: the weights are multiplied by that 0.
DEVICE u32 zero_point(u32 scales, u32 offsets, int row) {
  constexpr float ROUNDER = 3 << 22;  // the last bit of a sum with this counts 1
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(widen<FP16>(scales >> 16 * row)));
  return __float_as_uint(fmaf(-widen<FP16>(offsets >> 16 * row), inverse, ROUNDER));
}

// Whether part `index` of a slice has scales of its own. The second half of a group of 128 has not.
DEVICE constexpr bool starts_group(int index) { return index * 64 % GROUP_SIZE == 0; }

struct PackedPart {
  u32 codes[STEPS], scales[PART_GROUPS], offsets[PART_GROUPS];

  PackedPart() = default;

  DEVICE PackedPart(u32 atom, u32 first_scales, int index) {
    const uint4 words = load_shared_words(atom);
    codes[0] = words.x, codes[1] = words.y, codes[2] = words.z, codes[3] = words.w;
    if (starts_group(index))
      UNROLLED for (int i = 0; i < PART_GROUPS; ++i) {
        const u32 group = first_scales + (index * 64 / GROUP_SIZE + i) * GROUP_BYTES;
        scales[i] = ldmatrix_transposed(group);
        offsets[i] = ZERO_POINTS ? ldmatrix_transposed(group + OFFSETS_AT) : 0;
      }
  }
};

// Holds the current group's constants for a thread's two rows.
struct PartDecoder {
  u32 factors[HALVES], offsets[HALVES], scales;

  DEVICE void start_group(u32 group_scales, u32 group_offsets, int half) {
    if constexpr (ONE_STEP) {
      factors[half] = multiply(group_scales, code_factors(half));
      offsets[half] = multiply(group_scales, twice(MINUS | two_to_the(3 + BOOST - 133)));
    } else {
      constexpr u32 HIGH_BIAS = 0x6380;  // 960 in fp16: a high code's factor turns its 1024 into 64
      const auto of_row = [&](int row) { return zero_point(group_scales, group_offsets, row); };
      const auto of_rows = [&] { return MARLIN ? group_offsets : __byte_perm(of_row(0), of_row(1), 0x0400); };
      const u32 spread = ZERO_POINTS ? masked(of_rows(), twice(15))
                                     : twice(8) | EXPONENTS;  // each zero point stands where a masked code would
      factors[half] = code_factors(half), scales = group_scales;
      offsets[half] = multiply_add(spread, twice(MINUS | two_to_the(BOOST)), by_nibble(0, FP16 ? HIGH_BIAS : 0, half));
    }
  }

  DEVICE void decode(Part& part, const PackedPart& packed, int index) {
    UNROLLED for (int step = 0; step < STEPS; ++step) {
      const int group = 16 * step / GROUP_SIZE;
      if (starts_group(index) && 16 * step % GROUP_SIZE == 0)
        UNROLLED for (int half = 0; half < HALVES; ++half)
          start_group(packed.scales[group], packed.offsets[group], half);
      UNROLLED for (int i = 0; i < 4; ++i) {
        const int row = i % 2, half = i / 2 % HALVES, byte = MARLIN ? row : i / 2, nibble = MARLIN ? half : row;
        const u32 codes = masked(packed.codes[step] >> byte * 8, twice(15) << 4 * nibble);
        const u32 centred = multiply_add(codes, broadcast_half(factors[half], row), broadcast_half(offsets[half], row));
        part[step][i] = ONE_STEP ? centred : multiply(centred, broadcast_half(scales, row));
      }
    }
  }
};
