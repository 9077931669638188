// Loading a repacked weight. It is stored in atoms of 16 rows by one slice of K, which run along N. So a tile's part of
// a slice, with its scales, is one bulk copy. `p.stride_w_bytes` is the distance from one slice to the next.
#pragma once
#include "shared.cuh"

constexpr u32 ATOM_ROWS = 16;
constexpr u32 ATOM_ROW_BYTES = 64;  // without scales, as `p.k_bytes` and `p.prefetch_bytes` count

DEVICE const char* atom_address(const Params& p, u32 slice, u32 atom, int up) {
  return p.w + slice * p.stride_w_bytes + u64(atom + up * p.n / ATOM_ROWS) * ATOM_BYTES;
}

// In a slice of a gated tile, up's atoms follow the gate's.
DEVICE u32 up_atoms_offset(const Params& p) { return p.tile_n / ATOM_ROWS * ATOM_BYTES; }

struct AtomLoader {
  static constexpr bool shared = false;

  const Params& p;

  // A stage that passes the end of K repeats the last slice. TMA fills its tokens with zeros.
  DEVICE void load(const Shared& smem, int stage, int k_tile, u32 tile_row) const {
    const u32 bytes = min(p.tile_n, p.n) / ATOM_ROWS * ATOM_BYTES, last = (p.k_bytes - 1) / ATOM_ROW_BYTES;
    ROLLED for (int s = 0; s < SLICES; ++s)  // unrolled, a long stage would spill the producer's few registers
      UNROLLED for (int up = 0; up <= GATED_BANDS; ++up) {
        const char* from = atom_address(p, min(u32(k_tile * SLICES + s), last), tile_row / ATOM_ROWS, up);
        const u32 to = smem.slice(stage, s) + up * up_atoms_offset(p);
        cp_async_bulk(to, from, bytes, smem.full(stage).address, p.policy_w);
      }
  }
};

// Asks L2 for the atoms that start in the rows from `first` to `end`, in one split's first slices.
DEVICE void prefetch_atoms(const Params& p, int warp, u32 first, u32 end, u32 first_slice) {
  const u32 atom = (first + ATOM_ROWS - 1) / ATOM_ROWS, end_atom = (end + ATOM_ROWS - 1) / ATOM_ROWS;
  if (atom < end_atom)
    ROLLED for (u32 slice = warp; slice < p.prefetch_bytes / ATOM_ROW_BYTES; slice += 4 * CONSUMERS)
      UNROLLED for (int up = 0; up <= GATED_BANDS; ++up)
        prefetch_to_l2(atom_address(p, first_slice + slice, atom, up), (end_atom - atom) * ATOM_BYTES, p.policy_w);
}
