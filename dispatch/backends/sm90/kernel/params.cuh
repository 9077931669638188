// Compile-time constants and launch arguments. `program.py` defines the macros and `plan.py` fills `Params`.
//
// P is the operand on wgmma's 64-row side and Q the other: tokens and weights, or the reverse when SWAPPED.
#pragma once
#include "ptx.cuh"

constexpr int SLICE_BYTES = 128;  // of K: one row of a swizzled tile, and the step of promotion
constexpr int TEAM = PING_PONG ? 1 : CONSUMERS / K_SHARERS;  // warpgroups that share the rows of one tile
constexpr int TILE_P = 64 * BANDS * TEAM;  // a launch may use fewer rows; the rest hold garbage and are not stored
constexpr int THREADS = 128 * CONSUMERS + (CONSUMER_REGISTERS ? 128 : 64);
constexpr int TILE_M = SWAPPED ? TILE_Q : TILE_P;
constexpr int TILE_N = SWAPPED ? TILE_P : TILE_Q;
// A gated tile has the gate's rows of W and then as many of up's. In W, up's start at row `p.n`.
constexpr int OUT_Q = TILE_Q >> GATED_TILE;
// With swapped operands, each warpgroup has one band of the gate's rows and one of up's instead.
constexpr int OUT_BANDS = BANDS >> GATED_BANDS;
constexpr int CHUNKS = TILE_Q / MMA_N;
constexpr bool BLOCK_SCALED = SCALE_SPAN > 0;
constexpr int SPAN = BLOCK_SCALED ? SCALE_SPAN : 8;  // this many rows of W in a tile always share a block's scale
constexpr bool SCALED_AT_END = FP8 && !BLOCK_SCALED;

// `Layout.fault` refuses a config that breaks one of these, so none is ever built.
static_assert(MMA_N % 8 == 0 && MMA_N <= 256, "wgmma's n is a multiple of 8 up to 256");
static_assert(TILE_Q % MMA_N == 0, "the Q side is a whole number of wgmmas");
static_assert(TILE_P <= 256 && TILE_Q <= 256, "a TMA box has at most 256 rows");
static_assert(CONSUMERS >= 1 && CONSUMERS <= 4 && CONSUMERS % K_SHARERS == 0, "one to four warpgroups multiply");
static_assert(!PING_PONG || (CONSUMERS == 2 && K_SHARERS == 1), "ping-pong takes turns between two consumers");
static_assert(!(PING_PONG && SPLIT), "ping-pong and split-K use the same two barriers");
static_assert(!STORE_BUFFERS || !(SPLIT || K_SHARERS > 1), "partial accum take the place of the staging buffers");
static_assert(!BLOCK_SCALED || (FP8 && PARTIAL_SUMS && SPAN % 16 == 0), "block scales are applied at each promotion");
static_assert(WEIGHT_ONLY ? SWAPPED && !FP8 : WIDENING == 1 && K_SHARERS == 1,
              "only wgmma's P side can come from registers");
static_assert(!GATED_TILE || (!SWAPPED && !SPLIT && OUT_Q % 8 == 0), "one thread holds a gate's accumulator and up's");
static_assert(!GATED_BANDS || (REPACKED && BANDS == 2 && !SPLIT), "one thread holds a gate's band and up's");

// One thread's accumulators. A band is 64 P rows, and in each band element 4 * j + 2 * h + i is at
// P row 16 * warp + 8 * h + lane / 4 and Q row 8 * j + 2 * (lane % 4) + i.
using Accumulators = float[BANDS][TILE_Q / 2];

// A fragment is one warp's 16 x 16 piece of a band; the last one is half as wide if OUT_Q is not a multiple of 16.
constexpr int FRAGMENTS = (OUT_Q + 15) / 16;
DEVICE constexpr int fragment_size(int fragment) { return 16 * fragment + 8 < OUT_Q ? 8 : 4; }

#include "param_fields.cuh"  // generated from the list in `params.py`

struct Params : ParamFields {
  DEVICE bool has_one_scale() const { return !(scale_a_step | scale_w_step); }
};

// The row of W that is row `i` of the tile which starts at column `first` of D. Past the edge it is clamped.
#if GATED_TILE
#define WEIGHT_ROW(p, first, i) (min(first + (i) % OUT_Q, p.n - 1) + (i) / OUT_Q % 2 * p.n)
#else
#define WEIGHT_ROW(p, first, i) min(first + i, p.n - 1)
#endif
