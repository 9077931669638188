// Quantises the gated rows, where the gate-up kernel leaves that to a launch of its own.
#include "quantize.cuh"

extern "C" __global__ void __launch_bounds__(256, 3) ENTRY(const __grid_constant__ MoeParams l) {
  launch_dependents();
  const int rows = load_from_l2(l.row_count());  // the route kernel has ended
  grid_dependency_wait();
  const Quantizer quantizer = Quantizer::of_gated_rows(l);
  quantizer.run(0, rows, 0, quantizer.groups(), blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}
