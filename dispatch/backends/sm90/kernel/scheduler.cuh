// The tile scheduler: which tiles a block computes, and which part of K.
#pragma once
#include "params.cuh"

// A block's place in its cluster. Ranks run along N, then along M, then through the splits.
struct ClusterCoord {
  int rank, n, m, split;

  DEVICE explicit ClusterCoord(const Params& p) : rank(cluster_rank()) {
    n = p.coord_n_table >> 4 * rank & 15;
    m = p.coord_m_table >> 4 * rank & 15;
    split = SPLIT ? p.split_table >> 4 * rank & 15 : 0;
  }

  DEVICE int first_k_tile(const Params& p) const { return split * p.k_tiles_each + min(split, p.k_tiles_over); }
  DEVICE int k_tiles(const Params& p) const { return p.k_tiles_each + (SPLIT && split < p.k_tiles_over); }
};

// A scheduler's tile has at least these members.
struct DenseTile {
  int m, n;  // its first row and column of D

  // No row from here on is stored.
  DEVICE static int m_end(const Params& p) { return p.m; }
};

// A scheduler gives a block its tiles in order. Each role has a copy of its own, and all must give the same tiles.
//   READS_DEVICE_MEMORY   It reads counts that an earlier kernel wrote, so it is made only after the wait.
//   OVERLAPS_AT_EDGES     Two tiles may cover the same output. That needs an idempotent epilogue.
//   Scheduler(p), bool next(p, coord), tile
//
// This one needs only `Params`. All four schedules have one form: the slow axis is cut into strips and each strip
// into groups along the fast axis; slots number the tiles group by group, and cluster c takes slots c, c + clusters,
// and so on.
struct DenseScheduler {
  static constexpr bool READS_DEVICE_MEMORY = false, OVERLAPS_AT_EDGES = true;

  u32 slot = cluster_index();
  DenseTile tile;

  DEVICE explicit DenseScheduler(const Params&) {}

  DEVICE bool next(const Params& p, const ClusterCoord& coord) {
    while (slot < p.slots) {
      const u32 strip = p.strip_slots.quotient(slot), in_strip = slot - strip * p.strip_slots.value;
      const u32 group = p.group_slots.quotient(in_strip), in_group = in_strip - group * p.group_slots.value;
      const bool last = group == p.last_group;
      const u32 line = last ? p.last_width.quotient(in_group) : p.group_width.quotient(in_group);
      const int fast =
          group * p.group_width.value + in_group - line * (last ? p.last_width.value : p.group_width.value);
      // Odd groups run backwards, and so start on what the group before left in L2.
      const int slow = strip * p.strip_height + (group & p.snake ? p.strip_height - 1 - line : line);
      slot += p.clusters;
      if (fast < p.fast_tiles && slow < p.slow_tiles) {
        // TMA is slow to fill rows past the edge, so the last tile steps back over its neighbour.
        // Both then store the same bits to the rows that they share.
        tile.m = min(((p.along_m ? fast : slow) * p.cluster_m + coord.m) * p.tile_m, p.last_m);
        tile.n = min(((p.along_m ? slow : fast) * p.cluster_n + coord.n) * p.tile_n, p.last_n);
        return true;
      }
    }
    return false;
  }
};
