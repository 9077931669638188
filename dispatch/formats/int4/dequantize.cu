// Dequantises an int4 weight to 16 bits, for a miss. packing.py describes an atom. HALF_SCALES says that the scales
// are fp16. Each thread converts 8 elements of an upper row, and the same 8 of its lower row.
#include "conversions.cuh"

extern "C" __global__ void ENTRY(const u8* packed, uint4* out, i64 threads, i64 n, i64 k, i64 groups, i64 atom_bytes) {
  const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at >= threads) return;
  const u32 index = at / 128, along_n = n / 16, row = at % 128 / 16, piece = at % 16;
  const i64 column = index / along_n * 16 + piece;  // in eighths
  if (8 * column >= k) return;
  const u8* atom = packed + index * atom_bytes;
  const u8* codes = atom + piece / 8 * 512 + row * 64 + piece % 8 / 2 * 4;
  const u32 pair = piece * groups / 16 * 8 + row;
  for (int lower = 0; lower < 2; ++lower) {
    const float scale = widen<HALF_SCALES>(reinterpret_cast<const u16*>(atom + 1024)[2 * pair + lower]);
    const int zero_point = atom_bytes > 1024 + 32 * groups ? atom[1024 + 32 * groups + 2 * pair + lower] : 8;
    Vector8 vector;
    for (int i = 0; i < 8; ++i) {
      const u32 word = *reinterpret_cast<const u32*>(codes + i / 2 * 16);
      vector.values[i] = (int(word >> 16 * (i % 2) + 8 * (piece % 2) + 4 * lower & 15) - zero_point) * scale;
    }
    out[(index % along_n * 16 + 8 * lower + row) * (k / 8) + column] = vector.as_16_bits();
  }
}
