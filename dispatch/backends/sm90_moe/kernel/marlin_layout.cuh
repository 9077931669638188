// Where experts in Marlin's tiles, which Humming has too, lie in a pipeline stage. `dispatch/formats/int4/experts.py`
// and `dispatch/formats/mx/marlin.py` describe them in memory.
//
// A stage holds these TMA boxes, and then its tokens. Gate-up has each box twice: the gate's and then up's.
//   scales        [group][row]
//   zero points   [group][row], with as much room as the scales, even though they are 4 bits each
//   codes         [step of 16 along K][band of 64 rows][lane][atom of 16 rows], a word each
#pragma once
#include "expert_scheduler.cuh"

constexpr int STAGE_STEPS = SLICES * 8, STAGE_GROUPS = SLICES * 128 / GROUP_SIZE;
constexpr u32 SCALE_BYTES = MXFP4 ? 1 : 2;
constexpr u32 STEP_BYTES = 8 * WIDTH, GROUP_BYTES = SCALE_BYTES * WIDTH, ZERO_POINT_GROUP_BYTES = WIDTH / 2;
constexpr u32 CODE_BOX_BYTES = STAGE_STEPS * STEP_BYTES, SCALE_BOX_BYTES = STAGE_GROUPS * GROUP_BYTES;
constexpr u32 OFFSETS_AT = SCALE_BOX_BYTES << GATED, CODES_AT = OFFSETS_AT << ZERO_POINTS;
static_assert(WIDENING == 2 && WEIGHT_ROWS == TILE_N, "a slice has two parts, and a tile whole bands");
static_assert(WIDTH % 64 == 0 && (WIDTH & WIDTH - 1) == 0, "a box holds a power of two of bands");

// If a warp's lanes all read one atom's words, they would meet in a quarter of the banks. So each quarter of a warp
// takes its rows from another atom of the band, and the epilogue puts them back in order. marlin_rows.cuh
// gives the same order for a whole tile.
DEVICE u32 atom_of(u32 quarter) { return threadIdx.x / 32 % 4 ^ quarter; }
