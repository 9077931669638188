// Adds up each token's rows, where the down kernel leaves that to a launch of its own.
#include "sum.cuh"

extern "C" __global__ void __launch_bounds__(256, 3) ENTRY(const __grid_constant__ MoeParams l) {
  launch_dependents();
  const u32 item = blockIdx.x * blockDim.x + threadIdx.x, steps = (l.k / 8 + SUM_PIECES - 1) / SUM_PIECES;
  if (item / steps < l.m) sum_eights<SUM_PIECES, true>(l, item / steps, item % steps * 8, 8 * steps);
}
