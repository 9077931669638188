// What the kernels between two products share with a gated epilogue.
#pragma once
#include "eight.cuh"

// KIND is in the order of `Activation`: SiLU, GELU, and GELU by tanh, which is a sigmoid too.
template <int KIND>
DEVICE float activated(float gate) {
  if constexpr (KIND == 1) return 0.5f * gate * (1 + erff(gate * 0.70710678f));
  const float argument = KIND == 0 ? gate : 1.59576912f * gate * fmaf(0.044715f * gate, gate, 1);
  return __fdividef(gate, 1 + __expf(-argument));
}

// The scale that takes `peak` to the top of e4m3's range, or else the first power of two from there on.
DEVICE float scale_for(float peak, bool power_of_two) {
  const float scale = fmaxf(peak, SMALLEST_PEAK) * (1 / E4M3_MAX);
  return power_of_two ? __uint_as_float(__float_as_uint(scale) + 0x7fffff & 0x7f800000) : scale;
}
