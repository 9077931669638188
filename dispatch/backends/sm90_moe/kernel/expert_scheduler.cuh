// Which tiles a block computes, from the table that the route kernel made.
#pragma once
#include "moe_params.cuh"
#include "shared.cuh"

constexpr int WIDTH = GATED ? WEIGHT_ROWS / 2 : WEIGHT_ROWS;  // of a tile's output
constexpr int SLICE_ELEMENTS = FP8 ? 128 : 64;
#define HAS_BIASES MXFP4  // as gpt-oss has, with a clamped SwiGLU
#define SWIZZLED (MXFP4 && !REPACKED)

// The orders of the gate's and up's rows in an expert, as `W13Order` in `families/moe.py` describes them.
enum { GATE_FIRST, UP_FIRST, INTERLEAVED };
// One TMA box is a tile's gate or up, or as much of it as lies together.
constexpr int BOX_ROWS = W13_ORDER == INTERLEAVED && WIDTH > INTERLEAVED_ROWS ? INTERLEAVED_ROWS : WIDTH;
static_assert(W13_ORDER != INTERLEAVED || (GATED && !FP8), "a span of weight scales must lie together");

struct ExpertTile {
  int expert;
  int index;    // among the tiles of tokens
  int m, rows;  // its first row, and how many are real
  int n;        // its first column of the output

  // An expert's weight has `p.n` rows, or that many for the gate and as many for up.
  DEVICE static int expert_rows(const Params& p) { return GATED ? 2 * p.n : p.n; }

  // A tile holds the gate's rows and then up's. Its row `i` is row `n + i + shift` of its expert.
  DEVICE static int shift(const Params& p, int n, int i) {
    if constexpr (W13_ORDER == UP_FIRST) return i >= WIDTH ? -WIDTH : p.n;
    if constexpr (W13_ORDER == INTERLEAVED)
      return u32(n + i % WIDTH) / INTERLEAVED_ROWS * INTERLEAVED_ROWS + (i >= WIDTH ? -WIDTH : INTERLEAVED_ROWS);
    return GATED && i >= WIDTH ? p.n - WIDTH : 0;
  }

  // Returns the tile's row `i` as a row of its expert. One past the edge is clamped: its result is not stored.
  DEVICE int weight_row(const Params& p, int i) const {
    return min(n + i + shift(p, n, i), expert_rows(p) - 1);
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
