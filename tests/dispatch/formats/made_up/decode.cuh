// A word of scales holds two bf16 numbers: one for each part of 64 weights.
#pragma once

DEVICE u32 decode_pair(u32 packed) { return pack<false>((signed char)(packed), (signed char)(packed >> 8)); }

DEVICE bool has_rare_scale(u32) { return false; }

DEVICE void scale_part(Part& part, const u32 (&words)[2], int half, bool) {
  UNROLLED for (int i = 0; i < 4 * STEPS; ++i)
    part[i / 4][i % 4] = mul_bf16x2(part[i / 4][i % 4], broadcast_half(words[i % 2], half));
}
