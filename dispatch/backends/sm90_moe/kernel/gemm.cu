// One GEMM of a layer of experts, on the dense kernel's ring and main loop: gate-up if GATED, and else down or a
// grouped GEMM. A block has CONSUMERS warpgroups that multiply, and one whose warps load.
//
// Each kernel of a layer starts while the one before still runs. The GEMM that follows the route kernel lets the
// next one start only after its own wait. So by the time that the down kernel starts, the route kernel and all before
// it have ended: it may read the table and its weights at once, and waits only for the gated rows.
#include "expert_epilogues.cuh"
#include "loaders.cuh"
#include "mainloop.cuh"
#include "prefetch.cuh"
#if WEIGHT_ONLY
#if REPACKED
#define WEIGHT_READER "marlin_weights.cuh"
#else
#define WEIGHT_READER "swizzled_weights.cuh"
#endif
#include "weight_only_mainloop.cuh"
#endif

#if GATED && SWIZZLED
#include "clamped_swiglu_epilogue.cuh"
using Tokens = GatheredTokens;
using Epilogue = ClampedSwigluEpilogue;
#elif GATED
using Tokens = GatheredTokens;
using Epilogue = GatedEpilogue;
#elif FUSED
using Tokens = ContiguousTokens;
using Epilogue = SumEpilogue;
#else
using Tokens = ContiguousTokens;
using Epilogue = RowsEpilogue;
#endif

constexpr int BLOCK_THREADS = 128 * (CONSUMERS + 1);
constexpr int LOADER_REGISTERS = CONSUMERS == 4 ? 32 : 40;
constexpr int WEIGHTS_WARP = 4 * CONSUMERS, TILES_WARP = WEIGHTS_WARP + 1, FIRST_TOKEN_WARP = WEIGHTS_WARP + 2;
static_assert(128 * (CONSUMERS * CONSUMER_REGISTERS + LOADER_REGISTERS) <= 65536, "an SM has 65536 registers");
static_assert(!SPLIT && !STORE_BUFFERS && K_SHARERS == 1, "a block accum all of K, and has a staging area of its own");
static_assert(WEIGHT_ROWS % 16 == 0 && WEIGHT_ROWS <= TILE_N && TILE_M % 8 == 0, "boxes are whole swizzle atoms");
static_assert(!BLOCK_SCALED || WIDTH % SPAN == 0, "gate and up do not share a scale");
static_assert(!GATED || SWIZZLED || 32 % (WIDTH / 8) == 0, "a token's lanes lie in one warp");
static_assert(!WEIGHT_ONLY || !PING_PONG, "a consumer that decodes follows each of the scheduler's tiles");

// For every warp, once the barriers that it sets up are ready.
DEVICE void start(const Params& p, const MoeParams& l, const TensorMap& map_w, const ScaleMaps& map_scales, int warp) {
  named_sync(1, BLOCK_THREADS);
  if (GATED && !warp && l.prefetch_slices) prefetch_first_tile(p, l, map_w, map_scales);
  if constexpr (GATED || GROUPED) grid_dependency_wait();
  launch_dependents();
}

// For a warpgroup whose share of a tile has no token.
DEVICE void pass_over(Mainloop& mainloop) {
  ROLLED for (int left = mainloop.p.k_tiles_each; left; --left, mainloop.advance()) {
    mainloop.shared.full(mainloop.at.stage).wait(mainloop.at.parity);
    __syncwarp();
    mainloop.release(mainloop.at.stage);
  }
}

DEVICE void consume(const Params& p, const MoeParams& l, int warpgroup) {
  const Shared shared{p};
  const ClusterCoord coord(p);
  const int team = PING_PONG ? warpgroup : 0, member = TEAM > 1 ? warpgroup : 0;
  Mainloop mainloop{p, coord, member, team, 0};
  const Epilogue epilogue{{p, l, team, member}};
  const u32 slots = slot_count(p, l), step = gridDim.x << PING_PONG;
  ExpertScheduler scheduler{p, l};
  if (team) mainloop.skip_tile();
  for (u32 count = 0, slot = blockIdx.x + team * gridDim.x; slot < slots; slot += step, ++count) {
    Accumulators accum;
    if constexpr (PING_PONG) shared.turn(team).wait((count ^ team ^ 1) & 1);
#if WEIGHT_ONLY
    scheduler.next();
    const struct { int n; } first_weight_row{scheduler.tile.n << GATED};
    mainloop.run(accum, first_weight_row);
#else
    constexpr bool MAY_PASS = DIRECT && TEAM > 1;
    if (MAY_PASS && (scheduler.next(), __shfl_sync(~0u, scheduler.tile.rows, 0) <= 64 * BANDS * member))
      pass_over(mainloop);
    else
      mainloop.run<false>(accum, slot);  // an expert's few tokens leave even a large tile waiting for memory
#endif
    shared.factors_full(team).wait(count & 1);
    if constexpr (APPLIES_WEIGHTS && !SCALED_AT_END) apply_token_factors(p, accum, member);
    epilogue.store(accum, epilogue.staging.tile());
    shared.factors_empty().arrive();
    if constexpr (PING_PONG) mainloop.skip_tile();
  }
  epilogue.drain();
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    ENTRY(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_w,
#if REPACKED
          const __grid_constant__ TensorMap map_groups,
#if ZERO_POINTS
          const __grid_constant__ TensorMap map_zero_points,
#endif
#elif WEIGHT_ONLY
          const __grid_constant__ TensorMap map_scales,
#endif
          const __grid_constant__ MoeParams l, const __grid_constant__ Params p) {
#if ZERO_POINTS
  const ScaleMaps map_scales{map_groups, map_zero_points};
#elif REPACKED
  const ScaleMaps map_scales{map_groups, map_groups};  // the second is never read
#elif !WEIGHT_ONLY
  const TensorMap& map_scales = map_w;  // never read
#endif
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Shared shared{p};
  if (warp >= WEIGHTS_WARP) {
    if constexpr (CONSUMER_REGISTERS) setmaxnreg_dec<LOADER_REGISTERS>();
    if (elect_one()) {
      if (warp == WEIGHTS_WARP) prefetch_tensor_map(map_w);
      if (WEIGHT_ONLY && warp == TILES_WARP) prefetch_tensor_map(map_scales);
      if (warp == FIRST_TOKEN_WARP && !GATED) prefetch_tensor_map(map_a);
      ROLLED for (int stage = warp - WEIGHTS_WARP; stage < p.stages; stage += 4)
        shared.full(stage).init(1 + Tokens::ARRIVALS);
    }
    __syncwarp();
    start(p, l, map_w, map_scales, WEIGHTS_WARP);
    if (warp == WEIGHTS_WARP) {
      if (elect_one()) load_weights(p, l, map_w, map_scales);
    } else if (warp == TILES_WARP) {
      announce_tiles(p, l);
    } else if (warp < FIRST_TOKEN_WARP + TOKEN_WARPS) {
      load_tokens<Tokens>(p, l, map_a, warp - FIRST_TOKEN_WARP);
    }
  } else {
    shared.init_other_barriers(warp);
    start(p, l, map_w, map_scales, warp);
    if constexpr (CONSUMER_REGISTERS) setmaxnreg_inc<CONSUMER_REGISTERS ? CONSUMER_REGISTERS : 24>();
    consume(p, l, warp / 4);
  }
}
