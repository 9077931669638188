// Asking L2 for gate-up's first weights before the routing is sorted. It is a hint, so a wrong guess changes no result.
#pragma once
#include "loaders.cuh"

// For one whole warp, while the route kernel still sorts and memory would be idle. With few tokens each expert has one
// tile of them, so the ids tell which expert this block starts on. An earlier kernel may still be writing them.
DEVICE void prefetch_first_tile(const Params& p, const MoeParams& l, const TensorMap& map_w, const ScaleMaps& map_scales) {
  constexpr int HELD = 16;
  const u32 lane = threadIdx.x % 32, pairs = l.m * l.top_k;
  u32 experts[HELD];
  UNROLLED for (int i = 0; i < HELD; ++i)
    experts[i] = load_from_l2(static_cast<const int*>(l.topk_ids) + min(32 * i + lane, pairs - 1) * l.id_words);
  if (l.expert_map)
    UNROLLED for (u32& id : experts) id = load_from_l2(l.expert_map + min(id, u32(l.global_experts - 1)));
  int before = blockIdx.x / column_tiles(p);  // experts in use that come before this block's
  const int n = blockIdx.x % column_tiles(p) * WIDTH;
  ROLLED for (u32 first = 0; first < l.experts && before >= 0; first += 32) {
    u32 used = 0;
    UNROLLED for (u32 expert : experts) used |= expert - first < 32 ? 1u << expert % 32 : 0;
    UNROLLED for (int distance = 1; distance < 32; distance *= 2) used |= __shfl_xor_sync(~0u, used, distance);
    if (used >> lane & 1 && __popc(used & (1u << lane) - 1) == before && first + lane < l.experts)
#if WEIGHT_ONLY
      WeightLoader(p, map_w, map_scales, first + lane, n).prefetch(l.prefetch_slices);
#else
      ROLLED for (int slice = 0; slice < l.prefetch_slices; ++slice)
        UNROLLED for (int box = 0; box < WEIGHT_ROWS / BOX_ROWS; ++box) {
          const int expert = first + lane, i = box * BOX_ROWS;
          const int row = W13_ORDER == INTERLEAVED ? 2 * expert * p.n + i + ExpertTile::shift(p, n, i)
                                                   : (2 * (first + lane) + box) * p.n;
          prefetch_box(map_w, slice * SLICE_ELEMENTS, row + n, p.policy_w);
        }
#endif
    before -= __popc(used);
  }
  __syncwarp();
}
