// The gated epilogue for swapped operands. A warpgroup's first band is the gate's and its second is up's. Their product
// is stored as one plain band.
#pragma once
#include "activations.cuh"
#include "epilogue.cuh"

struct GatedBandsEpilogue : LinearEpilogue {
  static constexpr int OUT_N = TILE_N / 2;

  template <typename Tile>
  DEVICE static void load_factors(const Params& p, const Tile& tile, int lane) {
    load_biases(p, lane, [&](int i) { return min(tile.n + i % OUT_N, p.n - 1) + i / OUT_N * p.n; });
  }

  template <typename Tile>
  DEVICE void store_tile(Accumulators& accum, const Tile& tile) const {
    const Factors<Apply::ALL> gate(p, member), up(p, member + TEAM);
    UNROLLED for (int i = 0; i < TILE_Q / 2; ++i) {
      const int h = i / 2 % 2;
      accum[0][i] = activated<GATE_ACTIVATION>(gate.apply(accum[0][i], h, 1, 0)) * up.apply(accum[1][i], h, 1, 0);
    }
    store<Apply::ONE_SCALE>(accum, tile);
  }
};
