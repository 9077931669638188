// Dequantises an int4 weight to 16 bits, for a miss. packing.py describes an atom. HALF_SCALES says that the scales
// are fp16. Each thread converts 8 elements of an upper row, and the same 8 of its lower row.
#include "conversions.cuh"

extern "C" __global__ void ENTRY(const u32* codes, const u16* scales, const u16* offsets, uint4* out, i64 threads,
                                 i64 n, i64 k, i64 group_size) {
  const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at >= threads) return;
  const u32 atom = at / 64, along_n = n / 16, pair = at % 64 / 8, piece = at % 8;
  const u32 column = atom / along_n * 8 + piece;  // in eighths
  const u32* words = codes + i64(atom) * 128 + pair * 16 + piece / 2;
  for (int lower = 0; lower < 2; ++lower) {
    const i64 row = atom % along_n * 16 + 8 * lower + pair, group = column / u32(group_size / 8) * n + row;
    const float scale = widen<HALF_SCALES>(scales[group]);
    const int zero_point = !offsets ? 8 : scale ? int(0.5f - widen<HALF_SCALES>(offsets[group]) / scale) : 0;
    Vector8 vector;
    for (int i = 0; i < 8; ++i) {
      const int code = words[i / 2 * 4] >> 16 * (i % 2) + 8 * (piece % 2) + 4 * lower & 15;
      vector.values[i] = (code - zero_point) * scale;
    }
    out[row * (k / 8) + column] = vector.as_16_bits();
  }
}
