// Adds up each token's rows, where the down kernel leaves that to a launch of its own.
#include "sum.cuh"

extern "C" __global__ void __launch_bounds__(256, 3) sum(const __grid_constant__ Layer l) {
  launch_dependents();
  grid_dependency_wait();
  const u32 item = blockIdx.x * blockDim.x + threadIdx.x, steps = l.k / 8;
  if (item / steps < l.m) sum_eight(l, item / steps, item % steps * 8);
}
