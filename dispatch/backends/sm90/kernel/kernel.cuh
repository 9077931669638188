// The kernel, put together from a scheduler, the main loop and an epilogue. The file that includes this one names
// `Scheduler` and `Epilogue` first; scheduler.cuh and epilogue.cuh say what each must offer.
//
// A block has CONSUMERS warpgroups that multiply, a producer warp that loads the pipeline stages by TMA, and a warp
// that loads the scales and bias.
// Blocks wait only on their own cluster and use no global scratch memory, so any number may be resident.
#pragma once
#include "mainloop.cuh"
#include "producer.cuh"
#include "split_k.cuh"
#if WEIGHT_ONLY
#include "weight_only_mainloop.cuh"
#endif

constexpr int PRODUCER_WARP = 4 * CONSUMERS;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 4 ? 32 : 40;
static_assert(128 * (CONSUMERS * CONSUMER_REGISTERS + PRODUCER_REGISTERS) <= 65536, "an SM has 65536 registers");
static_assert(Epilogue::IDEMPOTENT || !Scheduler::OVERLAPS_AT_EDGES, "this epilogue must see each output once");
static_assert(!Scheduler::READS_DEVICE_MEMORY || !STORE_BUFFERS, "a TMA store stops at M, and not at a tile's m_end");

// The warp that loads each tile's scales and bias, so that consumers never wait on global memory.
template <typename Scheduler, typename Epilogue>
DEVICE void produce_factors(const Params& p, const TensorMap& map_d, int lane) {
  const Shared shared{p};
  const ClusterCoord coord(p);
  PipelineState at{0, 1};
  if constexpr (Scheduler::READS_DEVICE_MEMORY) grid_dependency_wait();
  Scheduler scheduler(p);
  grid_dependency_wait();
#if EARLY_WEIGHTS
  // This comes after the wait, since the next kernel may be an engine's, which reads earlier results without waiting.
  launch_dependents();
#endif
  for (u32 count = 0; scheduler.next(p, coord); ++count) {
    if constexpr (BLOCK_SCALED) load_block_scales(p, coord, scheduler.tile, at, lane);
    shared.factors_empty().wait(~count & 1);
    Epilogue::load_factors(p, scheduler.tile, lane);
    shared.factors_full(PING_PONG ? count & 1 : 0).arrive();
    if (STORE_BUFFERS && count + lane == 0) prefetch_tensor_map(map_d);
  }
}

// A consumer warpgroup: it runs the main loop and the epilogue for each of the block's tiles.
template <typename Scheduler, typename Epilogue>
DEVICE void consume(const Params& p, const TensorMap& map_d, int warpgroup) {
  const Shared shared{p};
  const ClusterCoord coord(p);
  const int team = PING_PONG ? warpgroup : 0, member = TEAM > 1 ? warpgroup : 0;
  const int k_share = K_SHARERS > 1 ? warpgroup : 0;
  Mainloop mainloop{p, coord, member, team, k_share};
  const Epilogue epilogue{p, map_d, warpgroup, member};
  const SplitK split_k{p, coord, member};
  // Consumers store only after loads that the producer made behind its wait, so only a scheduler needs one here.
  if constexpr (Scheduler::READS_DEVICE_MEMORY) grid_dependency_wait();
  Scheduler scheduler(p);
  const auto skip_tile = [&] { scheduler.next(p, coord), mainloop.skip_tile(); };
  if (team) skip_tile();
  for (u32 count = 0; scheduler.next(p, coord); ++count) {
    Accumulators accum;
    // Taking turns gives one team the tensor cores, and stops a team from waiting a whole pipeline phase ahead.
    if constexpr (PING_PONG) shared.turn(team).wait((count ^ team ^ 1) & 1);
    if (SPLIT && count && !k_share) split_k.release();
    mainloop.run(accum, scheduler.tile);
#if K_SHARERS > 1
    gather_shares(p, accum, k_share, count);
    if (k_share) continue;
#endif
    if constexpr (SPLIT) split_k.send(accum, count);
    shared.factors_full(team).wait(count & 1);
    if constexpr (SPLIT)
      split_k.reduce<Epilogue>(accum, count, scheduler.tile);
    else
      epilogue.store_tile(accum, scheduler.tile);
    shared.factors_empty().arrive();
    if constexpr (PING_PONG) skip_tile();
  }
  epilogue.drain();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    ENTRY(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_w,
          const __grid_constant__ TensorMap map_d,
#if REPACKED
          const __grid_constant__ TensorMap map_scales, const __grid_constant__ TensorMap map_offsets,
#endif
          const __grid_constant__ Params p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Shared shared{p};
  if (warp >= PRODUCER_WARP) {
    if constexpr (CONSUMER_REGISTERS) setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == PRODUCER_WARP) {
#if REPACKED
      produce<Scheduler>(p, map_a, map_w, map_scales, map_offsets);
#else
      produce<Scheduler>(p, map_a, map_w);
#endif
    } else {
      if (warp == PRODUCER_WARP + 1) shared.init_full_barriers();
      shared.sync_after_init();
      if (warp == PRODUCER_WARP + 1) produce_factors<Scheduler, Epilogue>(p, map_d, threadIdx.x % 32);
    }
  } else {
    prefetch_weights(p, warp);
    shared.init_other_barriers(warp);
    shared.sync_after_init();
    if constexpr (CONSUMER_REGISTERS) setmaxnreg_inc<CONSUMER_REGISTERS ? CONSUMER_REGISTERS : 24>();
    consume<Scheduler, Epilogue>(p, map_d, warp / 4);
  }
}
