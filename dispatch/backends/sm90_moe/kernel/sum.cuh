// A token's result: its rows of the down GEMM, weighted and added in the order of its ids.
#pragma once
#include "moe_params.cuh"

// For PIECES times eight columns, `step` apart. The fewer experts a token has, the more pieces keep memory busy.
// If WAITS, the down kernel may still be running; the route kernel and all before it have ended.
template <int PIECES, bool WAITS = false>
DEVICE void sum_eights(const MoeParams& l, i64 token, int column, int step) {
  constexpr int SHARES = 8 / PIECES;
  Vector8 totals[PIECES];
  ROLLED for (int first = 0; first < l.top_k; first += SHARES) {
    int rows[SHARES];
    float weights[SHARES];
    uint4 packed[SHARES][PIECES];
    UNROLLED for (int i = 0; i < SHARES; ++i) {
      const i64 pair = token * l.top_k + min(first + i, l.top_k - 1);
      rows[i] = load_from_l2(l.pair_rows() + pair);
      weights[i] = WEIGHTED_ROWS ? 1 : __int_as_float(load_from_l2(reinterpret_cast<const int*>(l.topk_weights + pair)));
    }
    if constexpr (WAITS) grid_dependency_wait();
    UNROLLED for (int i = 0; i < SHARES; ++i) {
      const bool counts = first + i < l.top_k && rows[i] >= 0;
      UNROLLED for (int piece = 0; piece < PIECES; ++piece)
        packed[i][piece] = counts ? load4_from_l2(l.y() + i64(rows[i]) * l.k + min(column + piece * step, l.k - 8)) : uint4{};
      weights[i] = counts ? weights[i] : 0;
    }
    UNROLLED for (int i = 0; i < SHARES; ++i)
      UNROLLED for (int piece = 0; piece < PIECES; ++piece) {
        const Vector8 share(packed[i][piece]);
        float* total = totals[piece].values;
        UNROLLED for (int j = 0; j < 8; ++j) total[j] = fmaf(weights[i], share.values[j], total[j]);
      }
  }
  UNROLLED for (int piece = 0; piece < PIECES; ++piece)
    if (column + piece * step < l.k)
      *reinterpret_cast<uint4*>(l.d + token * l.stride_d + column + piece * step) = totals[piece].as_16_bits();
}
