// The GEMM kernel's decode step for MXFP8 (WIDENING 2) and MXFP4 (WIDENING 4). weight_only_mainloop.cuh includes it.
#pragma once

constexpr u32 TWO_EXPONENTS = 0x00800080;  // the lowest exponent bit of both halves of a bf16x2

// 2^(byte - 127), twice in bf16. Byte 0 is a subnormal and byte 255 is NaN, and the same mantissa bit makes both.
DEVICE u32 powers(u32 byte) { return byte * TWO_EXPONENTS | ((byte + 1) & 0xfe ? 0 : TWO_EXPONENTS / 2); }

// Two e2m1 elements in bf16, from one byte. An exponent goes to the low end of bf16's, so each is 2^126 too small.
DEVICE u32 decode_e2m1_pair(u32 byte) {
  // The multiplication puts the first element in bits 6 to 9, and the second in bits 22 to 25. The addition carries
  // the second's sign from bit 25 to bit 31. The first's sign has the second element above it, so it needs a shift.
  const u32 all_but_first_sign = byte * 0x00040040 + 0x7e000000;
  return (all_but_first_sign | byte << 12) & 0x81c081c0;
}

// Two neighbouring elements in bf16.
DEVICE u32 decode_pair(u32 packed) {
  if constexpr (WIDENING == 4) return decode_e2m1_pair(packed);
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(packed)));
  return pack<false>(widen<true>(halves), widen<true>(halves >> 16));
}

// Whether one of four scales cannot simply become an exponent. For e2m1 it must leave room for the 2^126.
DEVICE bool has_rare_scale(u32 word) {
  return (WIDENING == 4 ? word : (word - 0x01010101 & ~word) | (~word - 0x01010101 & word)) & 0x80808080;
}

// Multiplies a part by the scales in one half of each row's word. Instruction slots limit the main loop, so the
// rare scales have a branch of their own.
DEVICE void scale_part(Part& part, const u32 (&words)[2], int half, bool rare) {
  u32 factors[2];
  UNROLLED for (int row = 0; row < 2; ++row)
    factors[row] = __byte_perm(words[row], 0, 0x4140 + half * 0x202) * 128 + (WIDENING == 4) * 126 * TWO_EXPONENTS;
  if (rare) {
    UNROLLED for (int i = 0; i < 4 * STEPS; ++i) {
      u32& pair = part[i / 4][i % 4];
      if constexpr (WIDENING == 4) pair = mul_bf16x2(pair, 253 * TWO_EXPONENTS);
      pair = mul_bf16x2(pair, powers(words[i % 2] >> 8 * (2 * half + i / 8) & 255));
    }
    factors[0] = factors[1] = 127 * TWO_EXPONENTS;
  }
  UNROLLED for (int i = 0; i < 4 * STEPS; ++i)
    part[i / 4][i % 4] = mul_bf16x2(part[i / 4][i % 4], broadcast_half(factors[i % 2], i / 8));
}
