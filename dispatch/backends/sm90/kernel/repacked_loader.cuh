// Loading the stages of a GEMM with a repacked weight. Its codes are atoms of 16 rows by one part (64) of K, which run
// along N. `repacked_plan.py` describes the tensor maps. A stage holds these, each of which is one box as a rule:
//   scales, and any offsets   [group][row], with padding rows
//   codes                     [part][atom]
//   tokens                    [part][token], from `p.q_offset` on. Parts are `p.token_part_step` times 16 bytes apart
// A gated tile has each of the weight's boxes twice: the gate's and then up's.
// Marlin's atoms are 64 rows by 16 of K, so its codes are [part][step][atom]. Its offsets are packed zero points.
#pragma once
#include "shared.cuh"

constexpr u32 ATOM_ROWS = MARLIN ? 64 : 16, ATOM_BYTES = 512;
constexpr int PART_ATOMS = MARLIN ? 4 : 1;  // along K
constexpr u32 ATOM_ROW_BYTES = ATOM_BYTES / ATOM_ROWS;
constexpr int BOX_PARTS = SLICES * WIDENING, SLICE_GROUPS = 128 / GROUP_SIZE, BOX_GROUPS = SLICES * SLICE_GROUPS;
constexpr u32 GROUP_BYTES = 2 * TILE_P >> GATED_BANDS, SCALE_BOX_BYTES = BOX_GROUPS * GROUP_BYTES;
constexpr u32 OFFSETS_AT = SCALE_BOX_BYTES << GATED_BANDS, CODES_AT = OFFSETS_AT << ZERO_POINTS;
static_assert(GROUP_BYTES % 128 == 0, "a box starts on a multiple of 128 bytes");

// The size of one part in a box of codes.
DEVICE u32 part_bytes(const Params& p) { return MARLIN ? 32 * TILE_P >> GATED_BANDS : p.tile_n * ATOM_ROW_BYTES; }

struct AtomLoader {
  static constexpr bool shared = false;

  const Params& p;
  const TensorMap &codes, &scales, &offsets;

  DEVICE void prefetch_group_maps() const {
    prefetch_tensor_map(scales);
    if (ZERO_POINTS) prefetch_tensor_map(offsets);
  }

  // Past the end of K, TMA fills the codes and the tokens with zeros.
  DEVICE void load(const Shared& smem, int stage, int k_tile, u32 tile_row) const {
    const u32 start = smem.slice(stage, 0), full = smem.full(stage).address;
    UNROLLED for (int up = 0; up <= GATED_BANDS; ++up) {
      const u32 row = tile_row + up * p.n, to = start + CODES_AT + up * BOX_PARTS * part_bytes(p);
      tma_load_3d(to, codes, row / ATOM_ROWS, k_tile * BOX_PARTS * PART_ATOMS, full, p.policy_w);
      // A group that spans several slices is loaded once for each, so that consumers need not know its size.
      ROLLED for (int group = 0; group < BOX_GROUPS; group += p.box_groups) {
        const u32 at = start + up * SCALE_BOX_BYTES + group * GROUP_BYTES;
        const int stored = p.group_repeats.quotient(k_tile * BOX_GROUPS + group);
        tma_load(at, scales, row, stored, full, p.policy_w);
        if (ZERO_POINTS) tma_load(at + OFFSETS_AT, offsets, MARLIN ? row / 8 : row, stored, full, p.policy_w);
      }
    }
  }
};

// The blocks that share a tile of tokens each load some rows of it, from `first_row` on.
struct TokenLoader {
  const Params& p;
  const TensorMap& map;
  int first_row;
  bool shared;
  u16 ranks;

  DEVICE void load(const Shared& smem, int stage, int k_tile, int tile_row) const {
    const u32 start = smem.slice(stage, 0) + p.q_offset + first_row * SLICE_BYTES, full = smem.full(stage).address;
    if (first_row < p.tile_m)
      ROLLED for (int part = 0; part < BOX_PARTS; part += p.box_token_parts) {
        const u32 to = start + part * TILE_Q * SLICE_BYTES;
        if (shared)
          tma_load_3d_multicast(to, map, tile_row + first_row, k_tile * BOX_PARTS + part, full, p.policy_a, ranks);
        else
          tma_load_3d(to, map, tile_row, k_tile * BOX_PARTS + part, full, p.policy_a);
      }
  }
};

// Asks L2 for the atoms that start in the rows from `first` to `end`, in one split's first slices, and their scales.
DEVICE void prefetch_atoms(const Params& p, int warp, u32 first, u32 end, u32 first_slice) {
  first += -first % ATOM_ROWS, end += -end % ATOM_ROWS;
  if (first >= end) return;
  UNROLLED for (int up = 0; up <= GATED_BANDS; ++up) {
    ROLLED for (u32 part = warp; part < p.prefetch_bytes / ATOM_ROW_BYTES; part += 4 * CONSUMERS) {
      const char* run = p.w + (first_slice * WIDENING * PART_ATOMS + part) * p.stride_w_bytes;
      prefetch_to_l2(run + u64(first + up * p.n) * ATOM_ROW_BYTES, (end - first) * ATOM_ROW_BYTES, p.policy_w);
    }
    ROLLED for (u32 group = warp; group < p.prefetch_bytes / (GROUP_SIZE / 2); group += 4 * CONSUMERS) {
      const u64 stored = p.group_repeats.quotient(first_slice * SLICE_GROUPS + group);
      ROLLED for (u32 row = first; row < end; row += 64) {
        const u64 at = ((stored << GATED_BANDS) + up) * p.n + row;
        prefetch_line_to_l2(reinterpret_cast<const u16*>(p.scale_w) + at);
        if (ZERO_POINTS) prefetch_line_to_l2(p.offset_w + (MARLIN ? at / 4 : at));
      }
    }
  }
}
