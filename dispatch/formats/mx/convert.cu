// MODE 0: activations to e4m3 with a scale for each token. 1: with a given scale. 2: with one for each 128 elements.
// MODE 3 and 4: MXFP8 and MXFP4 weights to 16 bits. FP16 chooses fp16 over bf16. Each thread takes 8 elements a step.
#include "conversions.cuh"

#if MODE < 3
// A block takes one row of `width` steps, `stride` steps from the last. Scales for groups are stored token-fastest,
// in columns a multiple of 16 bytes apart, which the product can copy in bulk.
extern "C" __global__ void __launch_bounds__(1024)
    ENTRY(const uint4* x, uint2* out, float* scales, i64 width, i64 stride) {
#if __CUDA_ARCH__ >= 900
  // In this order: the GEMM after this one releases its dependents at once, and those may be anyone's kernels.
  asm volatile("griddepcontrol.wait;" ::: "memory");  // this may start under the kernel before it
  asm volatile("griddepcontrol.launch_dependents;");  // and the GEMM sets itself up while this runs
#endif
  x += blockIdx.x * stride, out += blockIdx.x * width;
  float scale = MODE == 1 ? *scales : 0;
  if (MODE == 0) {
    __shared__ float peaks[32];
    float peak = SMALLEST_PEAK;
#pragma unroll 4
    for (int at = threadIdx.x; at < width; at += blockDim.x) peak = fmaxf(peak, Vector8(x[at]).peak());
    peak = peak_across(32, peak);
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
    __syncthreads();
    scale = peak_across(32, threadIdx.x % 32 < blockDim.x / 32 ? peaks[threadIdx.x % 32] : 0) * (1 / E4M3_MAX);
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
  }
#pragma unroll 2
  for (int at = threadIdx.x; at - int(threadIdx.x % 32) < width; at += blockDim.x) {
    const Vector8 vector = at < width ? Vector8(x[at]) : Vector8();
    if (MODE == 2) scale = peak_across(16, vector.peak()) * (1 / E4M3_MAX);
    if (MODE == 2 && at % 16 == 0 && at < width) scales[i64(at / 16) * (gridDim.x + 3 & ~3) + blockIdx.x] = scale;
    if (at < width) out[at] = vector.as_e4m3(scale);
  }
}
#else
extern "C" __global__ void ENTRY(const u32* elements, uint4* out, const u8* scales, i64 steps) {
  const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at >= steps) return;
  const u32 byte = scales[at / 4];
  const float scale = __uint_as_float(byte << 23 | (byte == 0 || byte == 255 ? 1 << 22 : 0));
  Vector8 vector;
  for (int i = 0; i < 8; ++i) {
    // An element's bits, laid into fp16's, read as its value times a power of two.
    if (MODE == 3) {
      const u32 bits = elements[2 * at + i / 4] >> i % 4 * 8;
      const u16 half = (bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7;
      vector.values[i] = from_half(half) * 256 * scale;
    } else {
      const u32 bits = elements[at] >> 4 * i;
      vector.values[i] = from_half((bits & 8) << 12 | (bits & 7) << 9) * 16384 * scale;
    }
  }
  out[at] = vector.as_16_bits();
}
#endif
