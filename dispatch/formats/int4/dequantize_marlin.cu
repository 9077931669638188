// Dequantises an int4 weight in Marlin's layout to 16 bits, as dequantize.cu does. marlin.py describes an atom.
// Each thread converts 8 elements of an upper row, and the same 8 of its lower row.
#include "conversions.cuh"

extern "C" __global__ void ENTRY(const u32* codes, const u16* scales, const u32* zero_points, uint4* out, i64 threads,
                                 i64 n, i64 k, i64 group_size) {
  const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at >= threads) return;
  const u32 piece = at % 8, block = at / 8 % 4, pair = at / 32 % 8, along_n = n / 64, atom = at / 256 % along_n;
  const u32 column = at / 256 / along_n * 8 + piece;  // in eighths
  const u32* words = codes + (i64(column / 2) * along_n + atom) * 128 + pair * 16 + block;
  const i64 first = column / u32(group_size / 8) * n + 64 * atom;
  for (int lower = 0; lower < 2; ++lower) {
    const int of_channel = block / 2 * 32 + pair / 2 * 8 + block % 2 * 4 + 2 * lower + pair % 2;
    const int place = group_size == k ? of_channel : 8 * pair + 2 * block + lower;
    const float scale = widen<HALF_SCALES>(scales[first + place]);
    const int zero_point = zero_points ? zero_points[first / 8 + pair] >> 16 * lower + 4 * block & 15 : 8;
    Vector8 vector;
    for (int i = 0; i < 8; ++i) {
      const int code = words[i / 2 * 4] >> 16 * (i % 2) + 8 * lower + 4 * (piece % 2) & 15;
      vector.values[i] = (code - zero_point) * scale;
    }
    out[i64(64 * atom + 16 * block + 8 * lower + pair) * (k / 8) + column] = vector.as_16_bits();
  }
}
