// D[M, N] = scales * A[M, K] . W[N, K]^T + bias on sm_90a.
//
// A block has CONSUMERS warpgroups that multiply, one warp that fills the ring, and one that fetches scales and bias.
// Blocks wait only on their own cluster and use no global scratch memory, so any number may be resident.
#include "factors.cuh"
#include "mainloop.cuh"
#include "producer.cuh"
#include "split.cuh"

constexpr int THREADS = 128 * CONSUMERS + (CONSUMER_REGISTERS ? 128 : 64);
constexpr int PRODUCER_WARP = 4 * CONSUMERS;
constexpr int BARRIERS_READY = 1;

DEVICE void consume(const Params& p, const TensorMap& map_d, int warpgroup) {
  const Shared shared{p};
  const Place place(p);
  const int team = PING_PONG ? warpgroup : 0, member = PING_PONG ? 0 : warpgroup;
  Mainloop mainloop{p, place, member, team};
  Epilogue epilogue{p, map_d, warpgroup, member};
  const Reduction reduction{p, place, member};
  Tiles tile;
  const auto skip_tile = [&] { tile.next(p, place), mainloop.at.skip_tile(p); };
  if (team) skip_tile();
  // Consumers store only after loads that the producer made behind its wait, so they need no wait of their own.
  for (u32 count = 0; tile.next(p, place); ++count) {
    Sums sums;
    // Taking turns keeps the tensor cores for one team, and keeps a team from waiting a whole lap ahead in the ring.
    if constexpr (PING_PONG) shared.turn(team).wait((count ^ team ^ 1) & 1);
    if (SPLIT && count) reduction.reopen();
    mainloop.run(sums);
    if constexpr (SPLIT) reduction.send(sums, count);
    shared.factors_full(team).wait(count & 1);
    if constexpr (SPLIT)
      reduction.finish(sums, tile, count);
    else
      epilogue.run(sums, tile);
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared.factors_empty().arrive();
    if constexpr (PING_PONG) skip_tile();
  }
  epilogue.drain();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gemm(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_w,
         const __grid_constant__ TensorMap map_d, const __grid_constant__ Params p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const bool multicast = p.cluster_n * p.cluster_m > 1, clustered = SPLIT || multicast;

  // The producer sets up the barriers and goes straight on. Unless it multicasts, it waits for nobody.
  if (warp == PRODUCER_WARP) {
    if (elect_one()) prefetch_map(map_w), prefetch_map(map_a);
    Shared{p}.init_barriers(lane);
    named_arrive(BARRIERS_READY, THREADS);
    if (clustered) cluster_arrive();
    if (multicast) cluster_wait();
  } else {
    if (clustered) cluster_arrive();
    if (warp < PRODUCER_WARP) prefetch_weights(p, warp, PRODUCER_WARP);
    if (BOXED_FRAGMENTS && threadIdx.x == 0) prefetch_map(map_d);
    named_sync(BARRIERS_READY, THREADS);
    if (clustered) cluster_wait();
  }
  let_next_kernel_start();

  if (warp >= PRODUCER_WARP) {
    if constexpr (CONSUMER_REGISTERS) yield_registers<40>();
    if (warp == PRODUCER_WARP) {
      if (elect_one()) produce(p, map_a, map_w);
      __syncwarp();
      if (clustered && !multicast) cluster_wait();
    } else if (warp == PRODUCER_WARP + 1) {
      feed_factors(p, lane);
    }
  } else {
    if constexpr (CONSUMER_REGISTERS) take_registers<CONSUMER_REGISTERS ? CONSUMER_REGISTERS : 24>();
    consume(p, map_d, warp / 4);
  }
}
