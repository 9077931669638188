// The block's shared memory: the pipeline stages, and the barriers between the producer and the consumers.
#pragma once
#include "barrier.cuh"
#include "params.cuh"

// Racecheck cannot see that one lane's arrival covers its whole warp's reads of block scales.
// Checking builds spell it out.
constexpr bool EVERY_LANE_RELEASES = TRAP_WAITS && BLOCK_SCALED;

extern __shared__ __align__(1024) char shared_memory[];

struct Shared {
  const Params& p;
  u32 base = __cvta_generic_to_shared(shared_memory);

  // Keeps the base in a register, or hot loops would read it from a slow special one. The whole warp must call it.
  DEVICE static Shared pinned(const Params& p) { return {p, __shfl_sync(~0u, Shared{p}.base, 0)}; }

  DEVICE u32 slice(int stage, int index) const { return base + (stage * SLICES + index) * p.slice_stride; }
  DEVICE u32 staging() const { return base + p.staging_offset; }  // for the output, or other splits' partial sums
  DEVICE u32 biases() const { return base + p.factors_offset; }
  DEVICE u32 weight_scales() const { return biases() + 4 * TILE_N; }
  DEVICE u32 token_scales() const { return biases() + 8 * TILE_N; }

  // Each slice has the tokens' scales, and then two sets of 16 for the weights.
  DEVICE u32 token_block_scales(int stage, int index) const {
    return base + p.block_scales_offset + (stage * SLICES + index) * 4 * (TILE_M + 32);
  }

  DEVICE u32 weight_block_scales(int stage, int index, u32 parity) const {
    return token_block_scales(stage, index) + 4 * (TILE_M + 16 * parity);
  }

  DEVICE Barrier barrier(int index) const { return {base + p.barriers_offset + 8 * index}; }
  DEVICE Barrier factors_full(int team) const { return barrier(team); }
  DEVICE Barrier factors_empty() const { return barrier(2); }
  // Ping-pong and split-K exclude each other, so they use the same two barriers.
  DEVICE Barrier turn(int team) const { return barrier(3 + team); }
  DEVICE Barrier partials_full() const { return barrier(3); }
  DEVICE Barrier partials_empty() const { return barrier(4); }
  DEVICE Barrier full(int stage) const { return barrier(6 + 2 * stage); }
  DEVICE Barrier empty(int stage) const { return barrier(7 + 2 * stage); }

  // Setting up one barrier takes about 30 ns, so the warps that would otherwise idle share the work.
  DEVICE void init_full_barriers() const {
    if (elect_one()) {
      ROLLED for (int stage = 0; stage < p.stages; ++stage) full(stage).init(BLOCK_SCALED ? 34 : 1);
    }
    __syncwarp();
  }

  // Consumers arrive once for each warp, but on `factors_empty` once for each thread.
  DEVICE void init_other_barriers(int warp) const {
    if (elect_one()) {
      ROLLED for (int stage = 4 * CONSUMERS - 1 - warp; stage < p.stages; stage += 4 * CONSUMERS)
        empty(stage).init(4 * TEAM * K_SHARERS * (EVERY_LANE_RELEASES ? 32 : p.cluster_n * p.cluster_m));
      if (warp < 1 + PING_PONG) factors_full(warp).init(32);
      if (warp == 2) factors_empty().init(128 * TEAM);
      if (PING_PONG && warp < 2) turn(warp).init(4);
      if (SPLIT && warp == 0) partials_full().init(1);
      if (SPLIT && warp == 1) partials_empty().init(4 * TEAM * p.splits);
    }
    __syncwarp();
  }

  // Every warp calls this once. After it the block's barriers are ready, and its peers' too.
  DEVICE void sync_after_init() const {
    if (SPLIT || p.cluster_n * p.cluster_m > 1) {
      fence_barrier_init();
      cluster_arrive();
      cluster_wait();
    }
    named_sync(1, THREADS);
#if !EARLY_WEIGHTS
    // This is safe: the launch is an ordinary one, or it follows a kernel of ours that has finished its own wait.
    launch_dependents();
#endif
  }
};

// A position in the pipeline: the stage, and the parity of its barriers' phase.
struct PipelineState {
  int stage;
  u32 parity;

  DEVICE void advance(const Params& p) {
    if (++stage == p.stages) stage = 0, parity ^= 1;
  }

  // Passes over the stages of a tile that the other warpgroup computes.
  DEVICE void skip_tile(const Params& p) {
    stage += p.skipped_stages, parity ^= p.skipped_parity;
    if (stage >= p.stages) stage -= p.stages, parity ^= 1;
  }
};
