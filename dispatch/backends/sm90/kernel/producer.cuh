// The producer warp, which loads A and W into the pipeline stages by TMA.
#pragma once
#include "scheduler.cuh"
#include "shared.cuh"
#if REPACKED
#include "repacked_loader.cuh"
#endif

// Loads one operand for one block. The blocks that share a tile each load `share` rows of it, as far as it goes.
// Each slice of a stage holds PARTS boxes of it, each COLUMNS wide.
template <int PARTS, int COLUMNS>
struct TmaLoader {
  const TensorMap& map;
  u64 policy;
  int first_row, offset;
  bool loads, shared;
  u16 ranks;

  DEVICE void load(const Shared& smem, int stage, int k_tile, int tile_row) const {
    const u32 full = smem.full(stage).address;
    const auto to = [&](int s) { return smem.slice(stage, s / PARTS) + offset + s % PARTS * TILE_Q * SLICE_BYTES; };
    const auto column = [&](int s) { return (k_tile * SLICES * PARTS + s) * COLUMNS; };
    if (!shared) {
      UNROLLED for (int s = 0; s < SLICES * PARTS; ++s) tma_load(to(s), map, column(s), tile_row, full, policy);
    } else if (loads) {
      ROLLED for (int s = 0; s < SLICES * PARTS; ++s)
        tma_load_multicast(to(s), map, column(s), tile_row + first_row, full, policy, ranks);
    }
  }
};

// A gated tile is two boxes. Where two blocks share it, the first loads the gate's and the second up's.
struct GatedLoader : TmaLoader<1, FP8 ? 128 : 64> {
  int first_up_row;

  DEVICE void load(const Shared& smem, int stage, int k_tile, int tile_row) const {
    TmaLoader box = *this;
    box.load(smem, stage, k_tile, tile_row);
    box.offset += OUT_Q * SLICE_BYTES;
    if (!shared) box.load(smem, stage, k_tile, tile_row + first_up_row);
  }
};

// The producer's loop, for one whole warp. It does what needs no barrier while the other warps set those up.
// A repacked weight has two more tensor maps, for its scales and its offsets.
template <typename Scheduler, typename... Maps>
DEVICE void produce(const Params& p, const TensorMap& map_a, const TensorMap& map_w, const Maps&... group_maps) {
  if (elect_one()) {
    prefetch_tensor_map(map_w);
    prefetch_tensor_map(map_a);
  }
  const Shared shared = Shared::pinned(p);
  const ClusterCoord coord(p);
  const int row_a = coord.n * p.share_a, row_w = coord.m * p.share_w;
#if REPACKED
  const TokenLoader a{p, map_a, row_a, p.cluster_n > 1, u16(((1 << p.cluster_n) - 1) << (coord.rank - coord.n))};
#else
  const TmaLoader<WIDENING, FP8 ? 128 : 64> a{
      map_a, p.policy_a, row_a, (SWAPPED ? p.q_offset : 0) + row_a * SLICE_BYTES, row_a < p.tile_m, p.cluster_n > 1,
      u16(((1 << p.cluster_n) - 1) << (coord.rank - coord.n))};
#endif
#if GATED_TILE
  const GatedLoader w{{map_w, p.policy_w, coord.m * p.n, p.q_offset + row_w * SLICE_BYTES, true, p.cluster_m > 1,
                       u16(p.column_mask << coord.n)},
                      p.n};
#elif REPACKED
  const AtomLoader w{p, map_w, group_maps...};
  if (elect_one()) w.prefetch_group_maps();
#else
  const TmaLoader<1, FP8 || WEIGHT_ONLY ? 128 : 64> w{
      map_w, p.policy_w, row_w, (SWAPPED ? 0 : p.q_offset) + row_w * SLICE_BYTES, row_w < p.tile_n, p.cluster_m > 1,
      u16(p.column_mask << (coord.rank - coord.m * p.cluster_n))};
#endif
  const bool multicast = a.shared || w.shared;
  const int first = coord.first_k_tile(p), end = first + coord.k_tiles(p);
  if constexpr (Scheduler::READS_DEVICE_MEMORY) grid_dependency_wait();
  Scheduler scheduler(p);
  const auto& tile = scheduler.tile;
  bool more = scheduler.next(p, coord);
  shared.sync_after_init();
#if EARLY_WEIGHTS
  // The pipeline is empty, and no running kernel writes the weights. So the first stages get theirs before the wait.
  int early = more ? min(p.stages, end - first) : 0;
  if (elect_one())
    ROLLED for (int stage = 0; stage < early; ++stage) {
      shared.full(stage).arrive_expecting(p.expected_bytes);
      w.load(shared, stage, first + stage, tile.n);
    }
  __syncwarp();
#endif
  grid_dependency_wait();
  if (elect_one()) {
    PipelineState at{0, 1};
    for (; more; more = scheduler.next(p, coord)) {
      ROLLED for (int k = first; k < end; ++k, at.advance(p)) {
#if EARLY_WEIGHTS
        if (early) {
          --early, a.load(shared, at.stage, k, tile.m);
          continue;
        }
#endif
        shared.empty(at.stage).wait_or_trap(at.parity);
        shared.full(at.stage).arrive_expecting(p.expected_bytes);
        w.load(shared, at.stage, k, tile.n);
        a.load(shared, at.stage, k, tile.m);
      }
    }
    // Other blocks' consumers arrive on this block's barriers, so it must outlive their last arrival.
    if (TRAP_WAITS || multicast)
      ROLLED for (int left = p.stages; left; --left, at.advance(p)) shared.empty(at.stage).wait_or_trap(at.parity);
  }
  __syncwarp();
}

// Asks L2 for the first bytes of the weight rows that the first wave reads. It needs no tensor map, barrier or
// schedule, so it goes out well before the first load; any block may ask for any row. It is right even while an
// earlier kernel still writes the weights, since L2 is where those writes land.
DEVICE void prefetch_weights(const Params& p, int warp) {
  const int first = blockIdx.x * p.prefetch_rows_each, end = min(first + p.prefetch_rows_each, p.prefetch_rows);
  if (elect_one())
    ROLLED for (int split = 0; split < (SPLIT ? p.splits : 1); ++split) {
      const int slice = SPLIT ? (split * p.k_tiles_each + min(split, p.k_tiles_over)) * SLICES : 0;
#if REPACKED
      prefetch_atoms(p, warp, first, end, slice);
#else
      const int from = slice * SLICE_BYTES;
      ROLLED for (int row = first + warp; row < end; row += 4 * CONSUMERS)
        prefetch_to_l2(p.w + row * p.stride_w_bytes + from, p.prefetch_bytes, p.policy_w);
#endif
    }
  __syncwarp();
}
