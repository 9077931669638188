// What both readers of MXFP4 experts share.
//
// Shifts and masks put an e2m1 at the low end of a bf16's exponent, where it is 2^126 too small. One multiplication
// applies its scale and 2^62, and the accumulators make up the other 2^64. So a weight is exact if its scale is from
// 2^-60 to 2^65. A larger scale, and the one for NaN, gives an infinite factor, so that the result is not finite.
#pragma once

constexpr u32 BOTH_HALVES = 0x10001;
constexpr u32 SIGNS = 0x8000 * BOTH_HALVES, EXPONENTS = 0x7f80 * BOTH_HALVES, CODES = 0x81c0 * BOTH_HALVES;
constexpr u32 SCALE_BOOST = (127 + 62 << 7) * BOTH_HALVES;
constexpr float DECODED_TO_TRUE = 0x1p64f;

// Returns the factors for two scales, each of which lies where a bf16 has its exponent.
DEVICE u32 factors_of(u32 scales) { return mul_bf16x2(scales & EXPONENTS, SCALE_BOOST); }
