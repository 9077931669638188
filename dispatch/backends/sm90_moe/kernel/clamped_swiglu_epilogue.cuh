// Gate-up for swizzled MXFP4: the biases and gpt-oss's clamped SwiGLU, in fp32, from the accumulators to global memory.
//
// The gate's and up's rows alternate, so a warp's 16 rows give 8 columns, and lanes 4 apart hold a gate and its up.
// The lane with the gates takes the upper 8 rows' column, and the other the lower 8 rows'.
#pragma once
#include "expert_epilogues.cuh"

struct ClampedSwigluEpilogue : Team {
  DEVICE void store(const Accumulators& accum, const ExpertTile& tile) const {
    const int lane = threadIdx.x % 32;
    const bool holds_up = lane & 4;
    const int column_holder = lane / 4 % 4 * 8 + lane / 16 * 4 + lane % 4;  // of column lane / 4
    UNROLLED for (int band = 0; band < BANDS; ++band) {
      const Factors<Apply::ALL> factors(p, member * BANDS + band);
      const int column = tile.n + factors.row / 2 + lane % 4 * 2;
      UNROLLED for (int first = 0; first < TILE_M; first += 8) {
        if (first >= tile.rows) break;
        float gated[2];  // for two neighbouring tokens
        UNROLLED for (int i = 0; i < 2; ++i) {
          const float* sums = accum[band] + first / 2 + i;
          const float upper = factors.apply(sums[0], 0, 1, 0), lower = factors.apply(sums[2], 1, 1, 0);
          const float other = __shfl_xor_sync(~0u, holds_up ? upper : lower, 4);
          gated[i] = clamped_swiglu(holds_up ? other : upper, holds_up ? lower : other);
        }
        const u32 two_columns = transposed(__shfl_sync(~0u, pack<false>(gated[0], gated[1]), column_holder));
        if (const int row = first + lane / 4; row < tile.rows && column < l.n)
          *reinterpret_cast<u32*>(l.h() + i64(tile.m + row) * l.n + column) = two_columns;
      }
    }
  }
};
