// Loading swizzled MXFP4 weights and their scales by TMA. Past the end of K, both are filled with zeros.
#pragma once
#include "expert_scheduler.cuh"
#include "swizzled_layout.cuh"

struct SwizzledLoader {
  const Params& p;
  const TensorMap &map_w, &map_scales;
  int line, scale_line, boxes;

  // For the tile of an expert whose output starts at column `n`.
  DEVICE SwizzledLoader(const Params& p, const TensorMap& map_w, const TensorMap& map_scales, u32 expert, u32 n)
      : p(p), map_w(map_w), map_scales(map_scales) {
    const u32 rows = ExpertTile::expert_rows(p), row = n << GATED;
    line = (expert * (PADDED_SWIZZLE ? rows + -rows % SCALE_ROWS : rows) + row) / ROWS_IN_LINE;
    scale_line = (expert * ((rows + SCALE_ROWS - 1) / SCALE_ROWS) + row / SCALE_ROWS) * SCALE_LINES;
    boxes = scale_boxes(row);
  }

  // Calls visit(offset in the slice, tensor map, column, line, L2 policy) for each box of a slice.
  // Neighbouring tiles share blocks of scales, so L2 is never told to evict those first.
  template <typename Visit>
  DEVICE void for_each_box(int slice, Visit visit) const {
    UNROLLED for (int part = 0; part < WIDENING; ++part)
      visit(part * PART_BOX_BYTES, map_w, (WIDENING * slice + part) * SLICE_BYTES, line, p.policy_w);
    UNROLLED for (int box = 0; box < 2; ++box)
      if (box < boxes)
        visit(SCALES_AT + box * SCALE_BOX_BYTES, map_scales, slice * SLICE_BYTES, scale_line + box * SCALE_LINES, p.policy_a);
  }

  DEVICE void load(const Shared& shared, int stage, int k_tile) const {
    const Barrier full = shared.full(stage);
    full.arrive_expecting(SLICES * (SCALES_AT + boxes * SCALE_BOX_BYTES));
    ROLLED for (int s = 0; s < SLICES; ++s)
      for_each_box(k_tile * SLICES + s, [&](int offset, const TensorMap& map, int column, int row, u64 policy) {
        tma_load(shared.slice(stage, s) + offset, map, column, row, full.address, policy);
      });
  }

  DEVICE void prefetch(int slices) const {
    ROLLED for (int slice = 0; slice < slices; ++slice)
      for_each_box(slice, [](int, const TensorMap& map, int column, int row, u64 policy) {
        prefetch_box(map, column, row, policy);
      });
  }
};

using WeightLoader = SwizzledLoader;
