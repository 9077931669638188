// MX weights to bf16, on the way from the ring to the tensor cores. WIDENING is 2 for e4m3 and 4 for e2m1.
#pragma once
#include "params.cuh"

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
