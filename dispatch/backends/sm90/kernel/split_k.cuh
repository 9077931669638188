// Split-K within a cluster. The splits own the fragments in turn. Each split sends the others their fragments,
// adds up its own in the order of the splits, so that timing never changes the result, and gives them to the epilogue.
#pragma once
#include "scheduler.cuh"
#include "shared.cuh"

constexpr int QUAD_BYTES = 16 * 128 * TEAM;                      // four accumulators from each consumer thread
constexpr int PARTIAL_BYTES = (TILE_Q > 8 ? 2 : 1) * QUAD_BYTES;  // one fragment from one split

struct SplitK {
  const Params& p;
  const ClusterCoord& coord;
  int member;

  DEVICE int rank_of(int split) const { return coord.rank + (split - coord.split) * p.cluster_n * p.cluster_m; }

  // Where `owner` keeps its `round`th fragment from `sender`.
  DEVICE u32 partial(int round, int owner, int sender) const {
    return Shared{p}.staging() + (round * (p.splits - 1) + sender - (sender > owner)) * PARTIAL_BYTES +
           16 * threadIdx.x;
  }

  // Tells the other splits that the last tile's partial sums are read. They wait for it, so they are still running.
  DEVICE void release() const {
    const int lane = threadIdx.x % 32;
    if (lane < p.splits) Shared{p}.partials_empty().arrive_on(rank_of(lane));
  }

  DEVICE void send(const Accumulators& accum, u32 count) const {
    const Shared shared{p};
    shared.partials_empty().wait(~count & 1);
    int owner = 0, round = 0, expected = 0;
    UNROLLED for (int i = 0; i < BANDS * FRAGMENTS; ++i) {
      const int fragment = i % FRAGMENTS, quads = fragment_size(fragment) / 4;
      if (owner == coord.split) {
        expected += quads * QUAD_BYTES;
      } else {
        const u32 to = map_to_rank(partial(round, owner, coord.split), rank_of(owner));
        UNROLLED for (int j = 0; j < quads; ++j)
          st_async4(to + j * QUAD_BYTES, accum[i / FRAGMENTS] + 8 * fragment + 4 * j,
                    map_to_rank(shared.partials_full().address, rank_of(owner)));
      }
      if (++owner == p.splits) owner = 0, ++round;
    }
    if (threadIdx.x == 0) shared.partials_full().arrive_expecting(expected * (p.splits - 1));
  }

  template <typename Epilogue, typename Tile>
  DEVICE void reduce(const Accumulators& accum, u32 count, const Tile& tile) const {
    Shared{p}.partials_full().wait(count & 1);
    int owner = 0, round = 0;
    UNROLLED for (int index = 0; index < BANDS; ++index) {
      const typename Epilogue::AnyBand band(p, member * BANDS + index);
      UNROLLED for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        if (owner == coord.split) {
          float total[8] = {};
          ROLLED for (int sender = 0; sender < p.splits; ++sender)
            UNROLLED for (int j = 0; j < fragment_size(fragment); j += 4) {
              const float* own = accum[index] + 8 * fragment + j;
              float4 part{own[0], own[1], own[2], own[3]};
              if (sender != owner) part = load_shared4(partial(round, owner, sender) + j / 4 * QUAD_BYTES);
              total[j] += part.x, total[j + 1] += part.y, total[j + 2] += part.z, total[j + 3] += part.w;
            }
          band.store_fragment(total, fragment, tile);
        }
        if (++owner == p.splits) owner = 0, ++round;
      }
    }
  }
};
