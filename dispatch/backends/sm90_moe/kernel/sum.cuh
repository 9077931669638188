// A token's result: its rows of the down product, weighted and added in the order of its ids.
#pragma once
#include "layer.cuh"

DEVICE void sum_eight(const Layer& l, i64 token, int column) {
  constexpr int IN_FLIGHT = 8;
  Eight total;
  ROLLED for (int first = 0; first < l.top_k; first += IN_FLIGHT) {
    int rows[IN_FLIGHT];
    float weights[IN_FLIGHT];
    uint4 packed[IN_FLIGHT];
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
      const i64 pair = token * l.top_k + min(first + i, l.top_k - 1);
      rows[i] = load_from_l2(l.pair_rows() + pair), weights[i] = l.topk_weights[pair];
    }
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
      const bool counts = first + i < l.top_k && rows[i] >= 0;
      packed[i] = counts ? load4_from_l2(l.y() + i64(rows[i]) * l.k + column) : uint4{};
      weights[i] = counts ? weights[i] : 0;
    }
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
      const Eight share(packed[i]);
      UNROLLED for (int j = 0; j < 8; ++j) total.values[j] = fmaf(weights[i], share.values[j], total.values[j]);
    }
  }
  *reinterpret_cast<uint4*>(l.d + token * l.stride_d + column) = total.as_16_bits();
}
