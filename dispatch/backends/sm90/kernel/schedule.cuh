// Which tiles a block computes, and which part of K.
#pragma once
#include "params.cuh"

// A block's place in its cluster. Ranks run along N, then along M, then through the splits.
struct Place {
  int rank, n, m, split;

  DEVICE explicit Place(const Params& p) : rank(cluster_rank()) {
    n = p.place_n_table >> 4 * rank & 15;
    m = p.place_m_table >> 4 * rank & 15;
    split = SPLIT ? p.split_table >> 4 * rank & 15 : 0;
  }

  DEVICE int first_k_tile(const Params& p) const { return split * p.k_tiles_each + min(split, p.k_tiles_over); }
  DEVICE int k_tiles(const Params& p) const { return p.k_tiles_each + (SPLIT && split < p.k_tiles_over); }
};

// All four schedules are one walk. The slow axis is cut into strips and each strip into groups along the fast axis;
// slots number the tiles group by group, and cluster c takes slots c, c + clusters, and so on.
struct Tiles {
  u32 slot = cluster_index();
  int m, n;  // the first row and column of this block's tile

  DEVICE bool next(const Params& p, const Place& place) {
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
        // The copy engine is slow to fill rows past the edge, so the last tile steps back over its neighbour.
        // Both then store the same bits to the rows that they share.
        m = min(((p.along_m ? fast : slow) * p.cluster_m + place.m) * p.tile_m, p.last_m);
        n = min(((p.along_m ? slow : fast) * p.cluster_n + place.n) * p.tile_n, p.last_n);
        return true;
      }
    }
    return false;
  }
};
