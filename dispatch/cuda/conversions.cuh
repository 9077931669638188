// Converting vectors of eight values between 16 bits, fp32 and e4m3. The macro FP16 chooses fp16 over bf16.
#pragma once
#include "ptx.cuh"

constexpr float E4M3_MAX = 448;
constexpr float SMALLEST_AMAX = 1e-12f;  // keeps a row of zeros from dividing by zero

DEVICE float from_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// The eight values that a thread loads at once, in fp32.
struct Vector8 {
  float values[8] = {};

  DEVICE Vector8() {}

  DEVICE explicit Vector8(uint4 packed) {
    const u32 pairs[4] = {packed.x, packed.y, packed.z, packed.w};
    for (int i = 0; i < 8; ++i) {
      const u16 bits = pairs[i / 2] >> i % 2 * 16;
      values[i] = FP16 ? from_half(bits) : __uint_as_float(u32(bits) << 16);
    }
  }

  DEVICE float amax() const {
    float amax = SMALLEST_AMAX;
    for (float value : values) amax = fmaxf(amax, fabsf(value));
    return amax;
  }

  DEVICE uint2 as_e4m3(float scale) const {
    const float inverse = 1 / scale;
    u16 pairs[4];
    for (int i = 0; i < 4; ++i)
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(pairs[i])
          : "f"(values[2 * i + 1] * inverse), "f"(values[2 * i] * inverse));
    return {pairs[0] | u32(pairs[1]) << 16, pairs[2] | u32(pairs[3]) << 16};
  }

  DEVICE uint4 as_16_bits() const {
    u32 pairs[4];
    for (int i = 0; i < 4; ++i)
      if (FP16)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
      else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

// The maximum over each group of `lanes` neighbouring lanes. The whole warp must call it.
DEVICE float amax_across(int lanes, float amax) {
  for (int distance = lanes / 2; distance; distance /= 2) amax = fmaxf(amax, __shfl_xor_sync(~0u, amax, distance));
  return amax;
}

// The scale that takes `amax` to the top of e4m3's range, rounded up to a power of two if asked.
DEVICE float scale_for(float amax, bool power_of_two) {
  const float scale = fmaxf(amax, SMALLEST_AMAX) * (1 / E4M3_MAX);
  return power_of_two ? __uint_as_float(__float_as_uint(scale) + 0x7fffff & 0x7f800000) : scale;
}
