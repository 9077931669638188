// The "factors" are the scales and the bias that the epilogue applies. One warp loads them into shared memory, and
// the consumers apply them from there to the finished accumulators.
#pragma once
#include "scheduler.cuh"
#include "shared.cuh"
#if MARLIN
#include "marlin_rows.cuh"
#endif

// Copies COUNT values to shared memory, with all the loads in flight together.
template <int COUNT, typename Load>
DEVICE void fill(u32 to, int lane, Load load) {
  float values[(COUNT + 31) / 32];
  UNROLLED for (int i = 0; i < COUNT; i += 32) values[i / 32] = load(i + lane);
  UNROLLED for (int i = 0; i < COUNT; i += 32)
    if (i + lane < COUNT) store_shared(to + 4 * (i + lane), values[i / 32]);
}

// Loads the bias of each of a tile's weight rows, which `column` maps to rows of W.
template <typename Column>
DEVICE void load_biases(const Params& p, int lane, const Column& column) {
#if MARLIN
  const auto place = [&](int i) {
    const int row = column(marlin_row(i));
    return p.permuted_bias ? marlin_channel_place(row) : row;
  };
#else
  const Column& place = column;
#endif
  // Adding minus zero changes no number, not even the sign of a zero.
  fill<TILE_N>(Shared{p}.biases(), lane, [&](int i) { return p.bias ? widen<HALF_OUT>(p.bias[place(i)]) : -0.f; });
}

// Loads a tile's factors. The whole warp must call it.
// Indices past the edge of D are clamped: their results are not stored.
template <typename Tile>
DEVICE void load_scales_and_bias(const Params& p, const Tile& tile, int lane) {
  const Shared shared{p};
  const auto column = [&](int i) { return WEIGHT_ROW(p, tile.n, i); };
  if constexpr (SCALED_AT_END) {
    // Two single scales become one, so that Apply::ONE_SCALE gives the same bits as the other modes.
    const bool one = p.has_one_scale();
    const float folded = one ? *p.scale_a : 1;
    fill<TILE_N>(shared.weight_scales(), lane, [&](int i) { return folded * p.scale_w[column(i) * p.scale_w_step]; });
    fill<TILE_M>(shared.token_scales(), lane,
                 [&](int i) { return one ? 1 : p.scale_a[min(tile.m + i, tile.m_end(p) - 1) * p.scale_a_step]; });
  }
  load_biases(p, lane, column);
}

// Which factors to apply. Reading one for each column is much of an epilogue's time, so simpler calls skip some.
// ALL is right for every call.
enum class Apply { ONE_SCALE, VECTOR_SCALES, ALL };

// The factors that go with one thread's two P rows of a band.
template <Apply APPLY>
struct Factors {
  static constexpr bool BIASED = APPLY == Apply::ALL, VECTORS = SCALED_AT_END && APPLY != Apply::ONE_SCALE;

  const Params& p;
  int row;  // the first P row of this warp, within the tile
  float scales[2], biases[2];

  DEVICE Factors(const Params& p, int band) : p(p), row(64 * band + threadIdx.x % 128 / 32 * 16) {
    const Shared shared{p};
    UNROLLED for (int h = 0; h < 2; ++h) {
      const int offset = 4 * (row + 8 * h + threadIdx.x % 32 / 4);
      if constexpr (VECTORS)
        scales[h] = load_shared((SWAPPED ? shared.weight_scales() : shared.token_scales()) + offset);
      if constexpr (SCALED_AT_END && !VECTORS) scales[h] = h ? scales[0] : load_shared(shared.weight_scales());
      if constexpr (BIASED && SWAPPED) biases[h] = load_shared(shared.biases() + offset);
    }
  }

  // Loads the factors of a thread's two Q rows in half `j` of a fragment. Any that the call lacks stay unchanged.
  DEVICE void load_q(int fragment, int j, float2& scale, float2& bias) const {
    const Shared shared{p};
    const int offset = 4 * (16 * fragment + 8 * j + threadIdx.x % 4 * 2);
    if constexpr (VECTORS) scale = load_shared2((SWAPPED ? shared.token_scales() : shared.weight_scales()) + offset);
    if constexpr (BIASED && !SWAPPED) bias = load_shared2(shared.biases() + offset);
  }

  // Swapped or not, the operations and their order are the same, and so are the bits.
  DEVICE float apply(float sum, int h, float q_scale, float q_bias) const {
    const float bias = !BIASED ? -0.f : SWAPPED ? biases[h] : q_bias;
    if constexpr (!SCALED_AT_END) return BIASED ? sum + bias : sum;
    if constexpr (!VECTORS) return sum * scales[h];
    return fmaf(sum * (SWAPPED ? q_scale : scales[h]), SWAPPED ? scales[h] : q_scale, bias);
  }
};
