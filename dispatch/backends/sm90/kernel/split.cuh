// Split-K within a cluster. Fragments are dealt to the splits in turn. Each split sends the others their fragments
// and finishes its own, adding in the order of the splits, so the result never depends on timing.
#pragma once
#include "epilogue.cuh"

constexpr int PARCEL_BYTES = 16 * 128 * TEAM;                    // four sums from each consumer thread
constexpr int LETTER_BYTES = (TILE_Q > 8 ? 2 : 1) * PARCEL_BYTES;  // one fragment from one split

struct Reduction {
  const Params& p;
  const Place& place;
  int member;

  DEVICE int rank_of(int split) const { return place.rank + (split - place.split) * p.cluster_n * p.cluster_m; }

  // Where `owner` keeps its `round`th fragment from `sender`.
  DEVICE u32 letter(int round, int owner, int sender) const {
    return Shared{p}.outbox() + (round * (p.splits - 1) + sender - (sender > owner)) * LETTER_BYTES + 16 * threadIdx.x;
  }

  // Tells the other splits that the last tile's letters are read. They wait for it, so they are still running.
  DEVICE void reopen() const {
    const int lane = threadIdx.x % 32;
    if (lane < p.splits) Shared{p}.sums_empty().arrive_on(rank_of(lane));
  }

  DEVICE void send(const Sums& sums, u32 count) const {
    const Shared shared{p};
    shared.sums_empty().wait(~count & 1);
    int owner = 0, round = 0, expected = 0;
    UNROLLED for (int i = 0; i < BANDS * FRAGMENTS; ++i) {
      const int fragment = i % FRAGMENTS, parcels = fragment_sums(fragment) / 4;
      if (owner == place.split) {
        expected += parcels * PARCEL_BYTES;
      } else {
        const u32 to = on_rank(letter(round, owner, place.split), rank_of(owner));
        UNROLLED for (int j = 0; j < parcels; ++j)
          send4(to + j * PARCEL_BYTES, sums[i / FRAGMENTS] + 8 * fragment + 4 * j,
                on_rank(shared.sums_full().address, rank_of(owner)));
      }
      if (++owner == p.splits) owner = 0, ++round;
    }
    if (threadIdx.x == 0) shared.sums_full().arrive_expecting(expected * (p.splits - 1));
  }

  DEVICE void finish(const Sums& sums, const Tiles& tile, u32 count) const {
    Shared{p}.sums_full().wait(count & 1);
    int owner = 0, round = 0;
    UNROLLED for (int index = 0; index < BANDS; ++index) {
      const Band<Finish::WITH_BIAS> band(p, member * BANDS + index);
      UNROLLED for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        if (owner == place.split) {
          float total[8] = {};
          ROLLED for (int sender = 0; sender < p.splits; ++sender)
            UNROLLED for (int j = 0; j < fragment_sums(fragment); j += 4) {
              const float* own = sums[index] + 8 * fragment + j;
              float4 part{own[0], own[1], own[2], own[3]};
              if (sender != owner) part = load_shared4(letter(round, owner, sender) + j / 4 * PARCEL_BYTES);
              total[j] += part.x, total[j + 1] += part.y, total[j + 2] += part.z, total[j + 3] += part.w;
            }
          band.store(tile, band.round(total, fragment), fragment);
        }
        if (++owner == p.splits) owner = 0, ++round;
      }
    }
  }
};
