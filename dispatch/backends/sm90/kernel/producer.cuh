// The thread that keeps the ring full.
#pragma once
#include "schedule.cuh"
#include "shared.cuh"

// One block's duty for one operand. The blocks that share a tile each load `share` rows of it, as far as it goes.
struct Feed {
  const TensorMap& map;
  u64 policy;
  int first_row, offset;
  bool loads, shared;
  u16 ranks;

  DEVICE void load(u32 slice, int column, int tile_row, Barrier full) const {
    if (!shared)
      load_box(slice + offset, map, column, tile_row, full.address, policy);
    else if (loads)
      multicast_box(slice + offset, map, column, tile_row + first_row, full.address, policy, ranks);
  }
};

DEVICE void produce(const Params& p, const TensorMap& map_a, const TensorMap& map_w) {
  const Shared shared{p};
  const Place place(p);
  const int row_a = place.n * p.share_a, row_w = place.m * p.share_w;
  const Feed a{map_a, p.policy_a, row_a, (SWAPPED ? p.q_offset : 0) + row_a * SLICE_BYTES,
               row_a < p.tile_m, p.cluster_n > 1, u16(((1 << p.cluster_n) - 1) << (place.rank - place.n))};
  const Feed w{map_w, p.policy_w, row_w, (SWAPPED ? 0 : p.q_offset) + row_w * SLICE_BYTES,
               row_w < p.tile_n, p.cluster_m > 1, u16(p.column_mask << (place.rank - place.m * p.cluster_n))};
  const int first = place.first_k_tile(p), end = first + place.k_tiles(p);
  Cursor at{0, 1};
  Tiles tile;
  bool more = tile.next(p, place);
  wait_for_earlier_kernel();
  for (; more; more = tile.next(p, place)) {
    ROLLED for (int k = first; k < end; ++k, at.advance(p)) {
      shared.empty(at.stage).watched_wait(at.parity);
      const Barrier full = shared.full(at.stage);
      full.arrive_expecting(p.expected_bytes);
      UNROLLED for (int s = 0; s < SLICES; ++s)
        w.load(shared.slice(at.stage, s), (k * SLICES + s) * SLICE_ELEMENTS, tile.n, full);
      UNROLLED for (int s = 0; s < SLICES; ++s)
        a.load(shared.slice(at.stage, s), (k * SLICES + s) * SLICE_ELEMENTS, tile.m, full);
      if (p.prefetch_run && ((k - first) * SLICES * SLICE_BYTES & (p.prefetch_run - 1)) == 0) {
        const int from = k * SLICES * SLICE_BYTES + p.prefetch_bytes;
        const int bytes = min(p.prefetch_run, min(end * SLICES * SLICE_BYTES, p.k_bytes) - from);
        if (bytes > 0)
          ROLLED for (int row = tile.n; row < min(p.n, tile.n + p.tile_n); ++row)
            prefetch_to_l2(p.w + row * p.stride_w_bytes + from, bytes, p.policy_w);
      }
    }
  }
  // Other blocks' consumers arrive on this block's barriers, so it must outlive their last arrival.
  if (TRAP_WAITS || a.shared || w.shared)
    ROLLED for (int left = p.stages; left; --left, at.advance(p)) shared.empty(at.stage).watched_wait(at.parity);
}

// Asks L2 for the start of the first weight tile. It needs no tensor map and no barrier, so it goes out first, and
// it is right even while an earlier kernel still writes the weights: L2 is where those writes land.
DEVICE void prefetch_weights(const Params& p, int warp, int warps) {
  const Place place(p);
  Tiles tile;
  if (!p.prefetch_bytes || !tile.next(p, place) || tile.m) return;
  const int from = place.first_k_tile(p) * SLICES * SLICE_BYTES;
  const int bytes = min(min(p.prefetch_bytes, place.k_tiles(p) * SLICES * SLICE_BYTES), p.k_bytes - from);
  if (elect_one())
    ROLLED for (int row = tile.n + warp; row < min(p.n, tile.n + p.tile_n); row += warps)
      prefetch_to_l2(p.w + row * p.stride_w_bytes + from, bytes, p.policy_w);
  __syncwarp();
}
