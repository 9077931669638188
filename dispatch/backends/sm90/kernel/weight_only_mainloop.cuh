// The main loop for weight-only formats. Packed weights are decoded to 16 bits in registers, between shared memory
// and the tensor cores. One slice of packed weights goes with WIDENING slices of tokens.
//
// A part is 64 rows by 64 elements: wgmma's register operand for four steps. A `WeightReader` supplies them:
//   READS_DEVICE_MEMORY                        It reads more than the stages, so it is made only after the wait.
//   WeightReader(loop, row)                    Makes the reader for one tile, given the thread's first row of W.
//   before_stage()                             Runs before the wait for each stage.
//   Held                                       What it keeps from one part of a stage to the next.
//   decode(part, held, loop, first_row, at)    Decodes a part of the current stage. The turns come in order.
//   finish(accum)                              Runs on the finished accumulators.
#pragma once
#include "mainloop.cuh"

constexpr int STAGE_PARTS = SLICES * WIDENING, OWN_PARTS = STAGE_PARTS / K_SHARERS;  // along K
constexpr int TURNS = OWN_PARTS * BANDS;  // the parts that one warpgroup decodes in each stage
static_assert(STAGE_PARTS % (2 * K_SHARERS) == 0, "each consumer takes a multiple of 128 of K");

using Part = u32[STEPS][4];  // odd registers belong to a thread's lower row

// The part that a warpgroup decodes in one of its turns. It is number `own` of the warpgroup's share of K, and
// number `index` of its slice.
struct PartCoord {
  int turn, band, own;
  u32 slice, index;

  DEVICE PartCoord(int turn, int k_share) : turn(turn), band(turn % BANDS), own(turn / BANDS) {
    const u32 along = OWN_PARTS * k_share + own;
    slice = along / WIDENING, index = along % WIDENING;
  }
};

DEVICE u32 broadcast_half(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

DEVICE u32 mul_bf16x2(u32 pair, u32 factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

#if defined(WEIGHT_READER)  // the header of a kernel that brings a reader of its own
#include WEIGHT_READER
#elif REPACKED
#include "repacked_weights.cuh"
#else
#include "row_major_weights.cuh"
#endif

// One part is decoded while the one before is multiplied.
template <typename Tile>
DEVICE void Mainloop::accumulate_decoded(Accumulators& accum, const Tile& tile) {
  const int first_row = member * BANDS * 64 + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  if constexpr (WeightReader::READS_DEVICE_MEMORY) grid_dependency_wait();
  WeightReader weights(*this, tile.n + first_row);
  Part parts[2];
  int previous = -1;
  ROLLED for (int left = coord.k_tiles(p); left; --left, previous = at.stage, advance()) {
    WeightReader::Held held;
    weights.before_stage();
    shared.full(at.stage).wait(at.parity);
    UNROLLED for (int i = 0; i < TURNS; ++i) {
      const PartCoord where(i, k_share);
      const auto [turn, band, own, slice, index] = where;
      Part& part = parts[i % 2];
      weights.decode(part, held, *this, first_row, where);
      wgmma_fence();
      UNROLLED for (int j = 0; j < STEPS; ++j)
        UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk) {
#if REPACKED
          const u32 offset = chunk * MMA_N * SLICE_BYTES + 32 * j;
          const u64 tokens = descriptor(start_q + (slice * WIDENING + index) * p.token_part_step + offset / 16);
#else
          const u32 offset = (index * TILE_Q + chunk * MMA_N) * SLICE_BYTES + 32 * j;
          const u64 tokens = descriptor(start_q + slice * slice_step() + offset / 16);
#endif
          wgmma(accum[band] + chunk * MMA_N / 2, part[j], tokens, previous >= 0 || own || j);
        }
      wgmma_commit();
      wgmma_wait<1>();
      if (!i && previous >= 0) release(previous);
    }
  }
  pass_turn();
  wgmma_wait<0>();
  release(previous);
  UNROLLED for (int band = 0; band < BANDS; ++band) pin<TILE_Q / 2>(accum[band]);
  weights.finish(accum);
}

// The first warpgroup adds up the others' accumulators for their shares of K, in a fixed order.
DEVICE void gather_shares(const Params& p, Accumulators& accum, int k_share, bool again) {
  constexpr int QUADS = BANDS * TILE_Q / 8, SHARE_BYTES = QUADS * 128 * 16;
  const auto address = [&](int share, int quad) {
    return Shared{p}.biases() - share * SHARE_BYTES + 16 * (128 * quad + threadIdx.x % 128);
  };
  const auto own = [&](int quad) { return accum[quad / (TILE_Q / 8)] + quad % (TILE_Q / 8) * 4; };
  if (again) named_sync(0, 128 * CONSUMERS);
  if (k_share) UNROLLED for (int quad = 0; quad < QUADS; ++quad) store_shared4(address(k_share, quad), own(quad));
  named_sync(0, 128 * CONSUMERS);
  if (!k_share)
    UNROLLED for (int i = 0; i < (K_SHARERS - 1) * QUADS; ++i) {
      const float4 part = load_shared4(address(1 + i / QUADS, i % QUADS));
      float* total = own(i % QUADS);
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
}
