// Dequantises an MX weight to 16 bits, for a miss. ELEMENT_BITS is 8 for MXFP8 and 4 for MXFP4.
// Each thread converts one of the weight's `vectors` groups of 8 elements.
#include "conversions.cuh"

extern "C" __global__ void ENTRY(const u32* elements, uint4* out, const u8* scales, i64 vectors) {
  const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at >= vectors) return;
  const u32 byte = scales[at / 4];
  const float scale = __uint_as_float(byte << 23 | (byte == 0 || byte == 255 ? 1 << 22 : 0));
  Vector8 vector;
  for (int i = 0; i < 8; ++i) {
    // An element's bits, placed in an fp16, read as its value times a power of two.
    if (ELEMENT_BITS == 8) {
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
