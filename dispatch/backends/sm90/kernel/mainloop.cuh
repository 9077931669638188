// The main loop: one consumer warpgroup's pass along K for one tile.
#pragma once
#include "block_scales.cuh"
#include "wgmma_instruction.cuh"  // generated: wgmma(accum, p, q, accumulate) for this build's width and type

constexpr int UNITS = SLICES * BANDS * CHUNKS;  // a unit is 64 x MMA_N accumulators over one slice of K
constexpr int STEPS = SLICE_BYTES / 32;

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that wgmma writes late. This keeps reads of the registers behind the wait.
template <int COUNT>
DEVICE void pin(float* registers) {
  UNROLLED for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// The wgmma descriptor of a K-major tile with the 128-byte swizzle, whose groups of 8 rows are 1024 bytes apart.
// `address` counts 16 bytes.
DEVICE u64 descriptor(u32 address) { return u64(0x40000040) << 32 | address; }

struct Mainloop {
  const Params& p;
  const ClusterCoord& coord;
  int member;  // this warpgroup's place in its team
  int team, k_share;
  const Shared shared = Shared::pinned(p);
  PipelineState at{0, 0};
  // Where the current stage's tiles start, as descriptors count. It is worked out while the stage before still runs.
  u32 start_p = first_p(), start_q = start_p + p_to_q();

  DEVICE u32 first_p() const { return (shared.base & 0x3ffff) / 16 + member * BANDS * 64 * SLICE_BYTES / 16; }
  DEVICE u32 p_to_q() const { return u32(p.q_offset) / 16 - member * BANDS * 64 * SLICE_BYTES / 16; }
  DEVICE u32 slice_step() const { return u32(p.slice_stride) / 16; }

  DEVICE void update_descriptors() {
    start_p = first_p() + at.stage * SLICES * slice_step(), start_q = start_p + p_to_q();
  }

  DEVICE void advance() { at.advance(p), update_descriptors(); }
  DEVICE void skip_tile() { at.skip_tile(p), update_descriptors(); }

  DEVICE void step(float* accum, int slice, int band, int chunk, int index, bool accumulate) const {
    const u32 along = slice * slice_step() + 2 * index;
    wgmma(accum, descriptor(start_p + along + band * 64 * SLICE_BYTES / 16),
          descriptor(start_q + along + chunk * MMA_N * SLICE_BYTES / 16), accumulate);
  }

  // A stage is free when every block that its tiles were multicast to has read it, so each of them is told.
  DEVICE void release(int stage) const {
    const int lane = threadIdx.x % 32, sharers = p.cluster_n * p.cluster_m;
    if (lane < sharers)
      shared.empty(stage).arrive_on(coord.split * sharers + lane);
    else if (EVERY_LANE_RELEASES)
      shared.empty(stage).arrive();
  }

  DEVICE void pass_turn() const {
    if (PING_PONG && threadIdx.x % 32 == 0) shared.turn(team ^ 1).arrive();
  }

  // The loop without promotion. One stage's wgmmas run while the next stage's are issued.
  DEVICE void accumulate(Accumulators& accum) {
    int previous = -1;
    ROLLED for (int left = coord.k_tiles(p); left; --left, advance()) {
      shared.full(at.stage).wait(at.parity);
      wgmma_fence();
      UNROLLED for (int i = 0; i < SLICES * STEPS; ++i)
        UNROLLED for (int band = 0; band < BANDS; ++band)
          UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk)
            step(accum[band] + chunk * MMA_N / 2, i / STEPS, band, chunk, i % STEPS, i || previous >= 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (previous >= 0) release(previous);
      previous = at.stage;
    }
    pass_turn();
    wgmma_wait<0>();
    release(previous);
    UNROLLED for (int band = 0; band < BANDS; ++band) pin<TILE_Q / 2>(accum[band]);
  }

  template <typename Tile>
  DEVICE void accumulate_decoded(Accumulators& accum, const Tile& tile);  // in weight_only_mainloop.cuh

  DEVICE void start_unit(float* partial, int unit) const {
    wgmma_fence();
    UNROLLED for (int i = 0; i < STEPS; ++i)
      step(partial, unit / (BANDS * CHUNKS), unit / CHUNKS % BANDS, unit % CHUNKS, i, i);
    wgmma_commit();
  }

  DEVICE static void clear(Accumulators& accum) {
    UNROLLED for (int band = 0; band < BANDS; ++band)
      UNROLLED for (int i = 0; i < TILE_Q / 2; ++i) accum[band][i] = 0;
  }

  DEVICE static void add_unit(Accumulators& accum, const float* partial, const BlockScales& scales, int unit) {
    float* total = accum[unit / CHUNKS % BANDS] + unit % CHUNKS * MMA_N / 2;
    UNROLLED for (int i = 0; i < MMA_N / 2; ++i)
      total[i] = BLOCK_SCALED ? fmaf(partial[i], scales.of(unit, i), total[i]) : total[i] + partial[i];
    pin<MMA_N / 2>(total);
  }

  // The loop with promotion. FP8 tensor cores keep too few bits for a long sum, so each unit starts from zero, and its
  // partial sums are added to fp32 accumulators.
  // With two sets of partial sums, one is added while the tensor cores fill the other.
  DEVICE void promote(Accumulators& accum) {
    constexpr int SETS = PARTIAL_SUMS > 1 ? 2 : 1, AHEAD = SETS - 1;
    clear(accum);
    bool ready = false;
    ROLLED for (int left = coord.k_tiles(p); left; --left) {
      float partials[SETS][MMA_N / 2];
      BlockScales scales;
      if (!ready) shared.full(at.stage).wait(at.parity);
      if constexpr (AHEAD) start_unit(partials[0], 0);
      UNROLLED for (int unit = 0; unit < UNITS; ++unit) {
        float* partial = partials[unit % SETS];
        if constexpr (BLOCK_SCALED) scales.read(shared, at, member, unit);  // behind a wgmma, reads would wait for it
        if (unit + AHEAD < UNITS) start_unit(partials[(unit + AHEAD) % SETS], unit + AHEAD);
        const int stage = at.stage;
        if (unit == UNITS - 1) {  // asking now takes the barrier's latency out of the gap between two wgmmas
          advance();
          ready = shared.full(at.stage).test(at.parity);
        }
        if (unit + AHEAD < UNITS)
          wgmma_wait<AHEAD>();
        else
          wgmma_wait<0>();
        pin<MMA_N / 2>(partial);
        if (unit == UNITS - 1) {
          if constexpr (BLOCK_SCALED) __syncwarp();  // every lane has read its scales
          release(stage);
        }
        add_unit(accum, partial, scales, unit);
      }
    }
    pass_turn();
  }

  // As promote(), for compute-bound tiles. With one set of partial sums, every cycle between two wgmmas counts. So the
  // loop's overhead and the wait for the next stage overlap a running wgmma. That holds a stage for longer, which a
  // memory-bound tile cannot afford.
  DEVICE void promote_without_gaps(Accumulators& accum) {
    clear(accum);
    float partial[MMA_N / 2];
    BlockScales scales;
    const auto start = [&](int unit) { scales.read(shared, at, member, unit), start_unit(partial, unit); };
    const auto finish = [&](int unit, int stage) {
      wgmma_wait<0>();
      pin<MMA_N / 2>(partial);
      if (unit == UNITS - 1) __syncwarp(), release(stage);
      add_unit(accum, partial, scales, unit);
    };
    const auto start_stage = [&] {
      start(0);
      UNROLLED for (int unit = 1; unit < UNITS; ++unit) finish(unit - 1, 0), start(unit);
      const int stage = at.stage;
      advance();
      return stage;
    };
    shared.full(at.stage).wait(at.parity);
    int stage = start_stage();
    _Pragma("unroll 2") for (int left = coord.k_tiles(p) - 1; left; --left) {
      shared.full(at.stage).wait(at.parity);
      finish(UNITS - 1, stage);
      stage = start_stage();
    }
    finish(UNITS - 1, stage);
    pass_turn();
  }

  template <bool TENSOR_BOUND = (TILE_P * TILE_Q >= 128 * 128), typename Tile>
  DEVICE void run(Accumulators& accum, const Tile& tile) {
#if WEIGHT_ONLY
    accumulate_decoded(accum, tile);
#elif PARTIAL_SUMS
    if constexpr (TENSOR_BOUND && BLOCK_SCALED && PARTIAL_SUMS == 1)
      promote_without_gaps(accum);
    else
      promote(accum);
#else
    accumulate(accum);
#endif
  }
};
