// The gate's activation functions, for the elementwise kernel and the gated epilogues.
#pragma once
#include "conversions.cuh"

// KIND is in the order of `Activation`: SiLU, GELU, and GELU by tanh, which is a sigmoid too.
template <int KIND>
DEVICE float activated(float gate) {
  if constexpr (KIND == 1) return 0.5f * gate * (1 + erff(gate * 0.70710678f));
  const float argument = KIND == 0 ? gate : 1.59576912f * gate * fmaf(0.044715f * gate, gate, 1);
  return __fdividef(gate, 1 + __expf(-argument));
}
