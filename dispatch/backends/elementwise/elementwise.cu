// The elementwise steps between two GEMMs, in one pass over each token's row: a residual add with an RMS norm, or the
// activation of a gate times up, or neither. The fp32 result is then rounded to 16 bits or quantised to e4m3.
//
// A thread holds STEPS vectors of 8 values in registers. A block takes a whole row where it needs a sum or the amax of
// it, and else one of the row's `pieces`.
#include "activations.cuh"
#include "argument_fields.cuh"  // generated from the list in `program.py`

enum Scales { NO_SCALES, FIXED_SCALE, TOKEN_SCALES, GROUP_SCALES };
constexpr int GROUP_LANES = 128 / 8;
// A row that is too wide for one block's registers is cut into pieces, and each piece scans the row for its amax.
static_assert(!SCANS_ROW || !(NORM || GATED), "the scan reads the values as they are stored");

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE float sum_across_warp(float sum) {
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

// Gives every thread the block's sum and amax, always added in the same order.
DEVICE void reduce(float& sum, float& amax) {
  extern __shared__ __align__(8) float2 of_warps[];
  const auto across_warp = [&] {
    if (NORM) sum = sum_across_warp(sum);
    if (SCALES == TOKEN_SCALES) amax = amax_across(32, amax);
  };
  const int lane = threadIdx.x % 32;
  across_warp();
  if (!lane) of_warps[threadIdx.x / 32] = {sum, amax};
  __syncthreads();
  const float2 own = lane < blockDim.x / 32 ? of_warps[lane] : float2{0, 0};
  sum = own.x, amax = own.y;
  across_warp();
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) ENTRY(const __grid_constant__ Arguments p) {
  // Once released, the next GEMM loads its weights while this runs.
  if constexpr (HAS_PDL)
    if (p.releases_at_once) launch_dependents();
  const i64 row = blockIdx.x / p.pieces;
  const int first = blockIdx.x % p.pieces * STEPS * blockDim.x + threadIdx.x;
  const auto place = [&](int step) { return first + step * int(blockDim.x); };
  const auto clamped = [&](int step) { return min(place(step), p.width - 1); };
  const uint4 *x = p.x + row * p.stride_x, *other = RESIDUAL ? p.residual + row * p.stride_residual : x + p.width;
  const uint4* earlier = EARLIER ? p.earlier + row * p.stride_earlier : nullptr;
  // A prefetch is right even while an earlier kernel still writes there, since L2 is where those writes land.
  if (NORM && p.prefetches && threadIdx.x % 2 == 0)
    for (int step = 0; step < STEPS; ++step) {
      prefetch(p.weight + clamped(step));
      if (RESIDUAL) prefetch(other + clamped(step));
      if (EARLIER) prefetch(earlier + clamped(step));
    }
  if constexpr (HAS_PDL) grid_dependency_wait();
  if constexpr (HAS_PDL)
    if (!p.releases_at_once) launch_dependents();

  uint4 loaded[STEPS][4];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    loaded[step][0] = x[clamped(step)];
    if (RESIDUAL || GATED) loaded[step][1] = other[clamped(step)];
    if (NORM) loaded[step][2] = p.weight[clamped(step)];
    if (EARLIER) loaded[step][3] = earlier[clamped(step)];
  }
  Vector8 held[STEPS];
  float squares = 0, amax = 0, scale = SCALES == FIXED_SCALE ? *p.scales : 0;
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const bool inside = place(step) < p.width;
    float* values = (held[step] = Vector8(loaded[step][0])).values;
    if (RESIDUAL || GATED) {
      Vector8 second(loaded[step][1]);
      if (EARLIER) {
        const Vector8 third(loaded[step][3]);
        for (int i = 0; i < 8; ++i) second.values[i] += third.values[i];
      }
      for (int i = 0; i < 8; ++i)
        values[i] = GATED ? activated<ACTIVATION>(values[i]) * second.values[i] : values[i] + second.values[i];
    }
    if (STORES_SUM && inside) p.sum[row * p.width + place(step)] = held[step].as_16_bits();
    if (NORM) {
      const Vector8 weight(loaded[step][2]);
      float own = 0;
      for (int i = 0; i < 8; ++i) own = fmaf(values[i], values[i], own), values[i] *= weight.values[i];
      if (inside) squares += own;
    }
    if (SCALES == TOKEN_SCALES)
      for (int i = 0; i < 8; ++i) amax = fmaxf(amax, fabsf(values[i]));
  }
  if (SCANS_ROW)
    for (int at = threadIdx.x; at < p.width; at += blockDim.x) amax = fmaxf(amax, Vector8(x[at]).amax());

  if (NORM || SCALES == TOKEN_SCALES) reduce(squares, amax);
  const float factor = NORM ? rsqrtf(squares / (8 * p.width) + p.epsilon) : 1;
  if (SCALES == TOKEN_SCALES) {
    scale = scale_for(amax * factor, p.power_of_two);
    if (!threadIdx.x) p.scales[row] = scale;
  }
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int at = place(step);
    for (float& value : held[step].values) value *= factor;
    if (SCALES == GROUP_SCALES) scale = scale_for(amax_across(GROUP_LANES, held[step].amax()), p.power_of_two);
    if (at >= p.width) continue;
    if (SCALES == GROUP_SCALES && at % GROUP_LANES == 0) p.scales[at / GROUP_LANES * p.stride_scales + row] = scale;
    if (SCALES == NO_SCALES)
      static_cast<uint4*>(p.out)[row * p.width + at] = held[step].as_16_bits();
    else
      static_cast<uint2*>(p.out)[row * p.width + at] = held[step].as_e4m3(scale);
  }
}
