// D[M, N] = scales * A[M, K] . W[N, K]^T + bias on sm_90a.
//
// A block has CONSUMERS warpgroups that multiply, one warp that fills the ring, and one that fetches scales and bias.
// Blocks wait only on their own cluster and use no global scratch memory, so any number may be resident.
#include "factors.cuh"
#include "mainloop.cuh"
#include "producer.cuh"
#include "split.cuh"
#if WIDENING > 1
#include "mx.cuh"
#endif

constexpr int PRODUCER_WARP = 4 * CONSUMERS;

DEVICE void consume(const Params& p, const TensorMap& map_d, int warpgroup) {
  const Shared shared{p};
  const Place place(p);
  const int team = PING_PONG ? warpgroup : 0, member = TEAM > 1 ? warpgroup : 0;
  const int k_share = K_SHARERS > 1 ? warpgroup : 0;
  Mainloop mainloop{p, place, member, team, k_share};
  const Epilogue epilogue{p, map_d, warpgroup, member};
  const Reduction reduction{p, place, member};
  Tiles tile;
  const auto skip_tile = [&] { tile.next(p, place), mainloop.skip_tile(); };
  if (team) skip_tile();
  // Consumers store only after loads that the producer made behind its wait, so they need no wait of their own.
  for (u32 count = 0; tile.next(p, place); ++count) {
    Sums sums;
    // Taking turns keeps the tensor cores for one team, and keeps a team from waiting a whole lap ahead in the ring.
    if constexpr (PING_PONG) shared.turn(team).wait((count ^ team ^ 1) & 1);
    if (SPLIT && count && !k_share) reduction.reopen();
    mainloop.run(sums, tile);
#if K_SHARERS > 1
    gather_shares(p, sums, k_share, count);
    if (k_share) continue;
#endif
    if constexpr (SPLIT) reduction.send(sums, count);
    shared.factors_full(team).wait(count & 1);
    if constexpr (SPLIT)
      reduction.finish(sums, tile, count);
    else
      epilogue.run(sums, tile);
    shared.factors_empty().arrive();
    if constexpr (PING_PONG) skip_tile();
  }
  epilogue.drain();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gemm(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_w,
         const __grid_constant__ TensorMap map_d, const __grid_constant__ Params p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Shared shared{p};
  if (warp >= PRODUCER_WARP) {
    if constexpr (CONSUMER_REGISTERS) yield_registers<CONSUMERS == 4 ? 32 : 40>();
    if (warp == PRODUCER_WARP) {
      produce(p, map_a, map_w);
    } else {
      if (warp == PRODUCER_WARP + 1) shared.init_full_barriers();
      shared.meet();
      if (warp == PRODUCER_WARP + 1) feed_factors(p, map_d, threadIdx.x % 32);
    }
  } else {
    prefetch_weights(p, warp);
    shared.init_other_barriers(warp);
    shared.meet();
    if constexpr (CONSUMER_REGISTERS) take_registers<CONSUMER_REGISTERS ? CONSUMER_REGISTERS : 24>();
    consume(p, map_d, warp / 4);
  }
}
