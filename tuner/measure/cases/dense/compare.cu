// Compares an output with its reference in one pass. The row after the last must still hold NaN.
// totals: the squared error, the squared reference, the wrong elements, and the elements written past the end.
extern "C" __global__ void compare(const unsigned short* out, const float* accumulator, const float* scale_a,
                                   const float* scale_w, double* totals, int m, int n, int scale_step, int half,
                                   float relative, float absolute) {
  float found[4] = {};
  for (int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y; column < n && row <= m; row += gridDim.y) {
    const long long at = (long long)row * n + column;
    float value = __uint_as_float(unsigned(out[at]) << 16);
    if (half) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(out[at]));
    if (row == m) {
      found[3] += value == value;
      break;
    }
    const float scale = scale_a ? scale_a[row * scale_step] * scale_w[column * scale_step] : 1;
    const float reference = accumulator[at] * scale, error = fabsf(value - reference);
    found[0] += error * error;
    found[1] += reference * reference;
    found[2] += !(error <= relative * fabsf(reference) + absolute * scale);
  }
  for (int i = 0; i < 4; ++i) {
    for (int distance = 16; distance; distance /= 2) found[i] += __shfl_xor_sync(~0u, found[i], distance);
    if (threadIdx.x % 32 == 0 && found[i] != 0) atomicAdd(totals + i, double(found[i]));
  }
}
