// D = scales * A . W^T + bias + each token's adapter. It starts while the shrink kernel runs.
#include "epilogue.cuh"
#include "expand.cuh"

// For accumulators that already have their scales and bias.
constexpr Apply NOTHING = Apply(-1);

template <>
struct Factors<NOTHING> {
  const Params& p;
  int row;

  DEVICE Factors(const Params& p, int band) : p(p), row(64 * band + threadIdx.x % 128 / 32 * 16) {}
  DEVICE void load_q(int, int, float2&, float2&) const {}
  DEVICE float apply(float sum, int, float, float) const { return sum; }
};

// Applies the factors to COUNT groups of 8 Q rows from group `first` on.
template <int COUNT, Apply APPLY>
DEVICE void apply_factors(const Factors<APPLY>& factors, float* accum, int first) {
  UNROLLED for (int j = 0; j < COUNT; ++j) {
    float2 scale{}, bias{};
    factors.load_q(0, first + j, scale, bias);
    UNROLLED for (int at = 0; at < 4; ++at)
      accum[4 * j + at] =
          factors.apply(accum[4 * j + at], at / 2, at % 2 ? scale.y : scale.x, at % 2 ? bias.y : bias.x);
  }
}

// Each output gets the same additions in the same order from any tile, so tiles may still overlap.
struct LoraEpilogue : LinearEpilogue {
  static constexpr int GROUPS = TILE_Q / 8, GROUPS_AT_ONCE = SWAPPED ? LOADS_IN_FLIGHT / 2 : LOADS_IN_FLIGHT;

  struct AnyBand : Band<NOTHING> {
    Factors<Apply::ALL> factors;

    DEVICE AnyBand(const Params& p, int band) : Band<NOTHING>(p, band), factors(p, band) {}

    DEVICE void store_fragment(float* accum, int fragment, const DenseTile& tile) const {
      if (fragment_size(fragment) == 8)
        apply_factors<2>(factors, accum, 2 * fragment), expand<2>(p, accum, row, 16 * fragment, tile);
      else
        apply_factors<1>(factors, accum, 2 * fragment), expand<1>(p, accum, row, 16 * fragment, tile);
      Band<NOTHING>::store_fragment(accum, fragment, tile);
    }
  };

  DEVICE LoraEpilogue(const Params& p, const TensorMap& map_d, int warpgroup, int member)
      : LinearEpilogue{p, map_d, warpgroup, member} {}

  DEVICE static void load_factors(const Params& p, const DenseTile& tile, int lane) {
    stage_ids(p, tile, lane);
    load_scales_and_bias(p, tile, lane);
  }

  DEVICE void store_tile(Accumulators& accum, const DenseTile& tile) const {
    UNROLLED for (int index = 0; index < BANDS; ++index) {
      const int band = member * BANDS + index;
      if (p.bias)
        apply_factors<GROUPS>(Factors<Apply::ALL>(p, band), accum[index], 0);
      else
        apply_factors<GROUPS>(Factors<Apply::VECTOR_SCALES>(p, band), accum[index], 0);
      expand_from<0>(accum[index], Factors<NOTHING>(p, band).row, tile);
    }
    store<NOTHING>(accum, tile);
  }

  template <int FIRST>
  DEVICE void expand_from(float* accum, int row, const DenseTile& tile) const {
    constexpr int COUNT = GROUPS - FIRST < GROUPS_AT_ONCE ? GROUPS - FIRST : GROUPS_AT_ONCE;
    expand<COUNT>(p, accum + 4 * FIRST, row, 8 * FIRST, tile);
    if constexpr (FIRST + COUNT < GROUPS) expand_from<FIRST + COUNT>(accum, row, tile);
  }
};

using Scheduler = DenseScheduler;
using Epilogue = LoraEpilogue;

// The shrink kernel lets this one start only when all earlier kernels have ended, so the wait in `expand` is the only
// one. TMA reads from L2. The warp that fetches scales and ids reads through L1, and its fence drops what that holds.
DEVICE void see_earlier_kernels() {
  if (threadIdx.x / 32 == 4 * CONSUMERS + 1) __threadfence();
}

#define grid_dependency_wait see_earlier_kernels
#include "kernel.cuh"
