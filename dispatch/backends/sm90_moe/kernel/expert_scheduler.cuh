// Which tiles a block computes, from the table that the route kernel made.
#pragma once
#include "moe_params.cuh"
#include "shared.cuh"

constexpr int WIDTH = GATED ? WEIGHT_ROWS / 2 : WEIGHT_ROWS;  // of a tile's output
constexpr int SLICE_ELEMENTS = FP8 ? 128 : 64;

struct ExpertTile {
  int expert;
  int index;    // among the tiles of tokens
  int m, rows;  // its first row, and how many are real
  int n;        // its first column of the output

  // An expert's weight has `p.n` rows, or that many for the gate and then as many for up.
  DEVICE static int expert_rows(const Params& p) { return GATED ? 2 * p.n : p.n; }

  // Of the tile's row `i`, within its expert. One past the edge is clamped: its result is not stored.
  DEVICE int weight_row(const Params& p, int i) const {
    return min(n + i + (GATED && i >= WIDTH ? p.n - WIDTH : 0), expert_rows(p) - 1);
  }
};

DEVICE u32 column_tiles(const Params& p) { return (p.n + WIDTH - 1) / WIDTH; }
DEVICE u32 slot_count(const Params& p, const MoeParams& l) { return load_from_l2(l.tile_count()) * column_tiles(p); }

// Slots number the tiles run by run, and block b takes slots b, b + blocks, and so on.
// Within a run, blocks that are neighbours share their weights.
struct ExpertScheduler {
  const Params& p;
  const MoeParams& l;
  u32 slot = blockIdx.x, slots = slot_count(p, l);
  uint4 coming = fetch();  // the next slot's `Run`, which is asked for a tile ahead
  ExpertTile tile;

  DEVICE uint4 fetch() const { return load4_from_l2(l.runs() + min(slot / column_tiles(p), u32(l.max_tiles - 1))); }

  DEVICE bool next() {
    if (slot >= slots) return false;
    const Run run{int(coming.x), int(coming.y), int(coming.z), int(coming.w)};
    const u32 tiles = u32(run.end_row - run.first_row + TILE_M - 1) / TILE_M;
    const u32 in_run = slot - run.first_tile * column_tiles(p), column = in_run / tiles, row = in_run - column * tiles;
    const int m = run.first_row + row * TILE_M;
    tile = {run.expert, int(run.first_tile + row), m, min(TILE_M, run.end_row - m), int(column * WIDTH)};
    slot += gridDim.x;
    coming = fetch();
    return true;
  }
};
