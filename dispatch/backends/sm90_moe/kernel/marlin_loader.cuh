// Loading the codes, scales and zero points of experts in Marlin's tiles by TMA. Our tiles divide both of a weight's sizes.
#pragma once
#include "marlin_layout.cuh"

struct ScaleMaps {
  const TensorMap &scales, &zero_points;
};

DEVICE void prefetch_tensor_map(const ScaleMaps& maps) {
  prefetch_tensor_map(maps.scales);
  if (ZERO_POINTS) prefetch_tensor_map(maps.zero_points);
}

struct MarlinLoader {
  const Params& p;
  const TensorMap& map_w;
  const ScaleMaps& maps;
  u32 first_k_tile, n;  // the first is counted through all experts

  // For the tile of an expert whose output starts at column `n`.
  DEVICE MarlinLoader(const Params& p, const TensorMap& map_w, const ScaleMaps& maps, u32 expert, u32 n)
      : p(p), map_w(map_w), maps(maps), first_k_tile(expert * p.k_tiles_each), n(n) {}

  // Calls visit(offset in the stage, tensor map, column, line, L2 policy) for each box of a stage.
  // Neighbouring tiles share L2 lines of scales and zero points, so L2 is never told to evict those first.
  template <typename Visit>
  DEVICE void for_each_box(int k_tile, Visit visit) const {
    const u32 along = first_k_tile + k_tile;
    UNROLLED for (int up = 0; up <= GATED; ++up) {
      const u32 row = n + up * p.n;
      visit(CODES_AT + up * CODE_BOX_BYTES, map_w, row, along * STAGE_STEPS, p.policy_w);
      visit(up * SCALE_BOX_BYTES, maps.scales, row, along * STAGE_GROUPS, p.policy_a);
      if (ZERO_POINTS) visit(OFFSETS_AT + up * SCALE_BOX_BYTES, maps.zero_points, row / 2, along * STAGE_GROUPS, p.policy_a);
    }
  }

  DEVICE void load(const Shared& shared, int stage, int k_tile) const {
    const Barrier full = shared.full(stage);
    full.arrive_expecting(CODE_BOX_BYTES + SCALE_BOX_BYTES + ZERO_POINTS * STAGE_GROUPS * ZERO_POINT_GROUP_BYTES << GATED);
    for_each_box(k_tile, [&](u32 offset, const TensorMap& map, int column, int line, u64 policy) {
      tma_load(shared.slice(stage, 0) + offset, map, column, line, full.address, policy);
    });
  }

  DEVICE void prefetch(int slices) const {
    ROLLED for (int k_tile = 0; k_tile * SLICES < slices; ++k_tile)
      for_each_box(k_tile, [](u32, const TensorMap& map, int column, int line, u64 policy) {
        prefetch_box(map, column, line, policy);
      });
  }
};

using WeightLoader = MarlinLoader;
