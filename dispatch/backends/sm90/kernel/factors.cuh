// The warp that brings scales and biases to shared memory, so that consumers never wait on global memory.
// Indices past the edge of D are clamped: their results are not stored.
#pragma once
#include "block_scales.cuh"

// All loads are in flight together.
template <int COUNT, typename Load>
DEVICE void fill(u32 to, int lane, Load load) {
  float values[(COUNT + 31) / 32];
  UNROLLED for (int i = 0; i < COUNT; i += 32) values[i / 32] = load(i + lane);
  UNROLLED for (int i = 0; i < COUNT; i += 32)
    if (i + lane < COUNT) store_shared(to + 4 * (i + lane), values[i / 32]);
}

DEVICE void feed_factors(const Params& p, const TensorMap& map_d, int lane) {
  const Shared shared{p};
  const Place place(p);
  Cursor at{0, 1};
  Tiles tile;
  wait_for_earlier_kernel();
  for (u32 count = 0; tile.next(p, place); ++count) {
    if constexpr (BLOCK_SCALED) feed_block_scales(p, place, tile, at, lane);
    shared.factors_empty().wait(~count & 1);
    const auto column = [&](int i) { return min(tile.n + i, p.n - 1); };
    if constexpr (SCALED_AT_END) {
      // Two single scales become one, so that the epilogue's short way gives the same bits as its long ones.
      const bool one = p.has_one_scale();
      const float folded = one ? *p.scale_a : 1;
      fill<TILE_N>(shared.weight_scales(), lane, [&](int i) { return folded * p.scale_w[column(i) * p.scale_w_step]; });
      fill<TILE_M>(shared.token_scales(), lane,
                   [&](int i) { return one ? 1 : p.scale_a[min(tile.m + i, p.m - 1) * p.scale_a_step]; });
    }
    // Adding minus zero changes no number, not even the sign of a zero.
    fill<TILE_N>(shared.biases(), lane, [&](int i) { return p.bias ? widen<HALF_OUT>(p.bias[column(i)]) : -0.f; });
    shared.factors_full(PING_PONG ? count & 1 : 0).arrive();
    if (STORE_BUFFERS && count + lane == 0) prefetch_map(map_d);
  }
}
