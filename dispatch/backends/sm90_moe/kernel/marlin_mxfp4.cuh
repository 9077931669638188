// Decoding MXFP4 experts in Marlin's layout, for marlin_weights.cuh. `dispatch/formats/mx/marlin.py` gives the bytes.
#pragma once
#include "e2m1.cuh"

constexpr int PART_GROUPS = 2;
DEVICE constexpr bool starts_group(int) { return true; }

struct RowsDecoder {
  // A word of scales is for two atoms. Each atom's are two bytes apart: the upper row's, and then the lower row's.
  template <typename Stored>
  DEVICE void decode(Part& part, const Stored& stored, int) const {
    constexpr u32 MAGNITUDES = 0x1dc * BOTH_HALVES;
    const u32 is_odd = atom_of(threadIdx.x % 32 / 8) % 2;
    UNROLLED for (int step = 0; step < STEPS; ++step) {
      const u32 factors = factors_of(stored.scales[step / 2] >> is_odd << 7 * !is_odd);
      UNROLLED for (int row = 0; row < 2; ++row) {
        // A row has a byte in each half of the word. Its two codes' signs stay, and their other bits move down by six.
        const u32 word = stored.codes[step], signs = row ? word : word << 8, rest = row ? word >> 6 : word << 2;
        const u32 spread = rest & MAGNITUDES | signs & ~MAGNITUDES;
        UNROLLED for (int half = 0; half < 2; ++half)
          part[step][2 * half + row] = mul_bf16x2(spread << 4 * !half & CODES, broadcast_half(factors, row));
      }
    }
  }
};
