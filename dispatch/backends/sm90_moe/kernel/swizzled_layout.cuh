// Where swizzled MXFP4 weights lie in a pipeline stage. `dispatch/formats/mx/swizzle.py` describes them in memory.
//
// A slice is 128 of K. It starts with two TMA boxes of elements, each of 64 of K, in which four rows of the weight take
// one line of 128 bytes. Then comes a box for each block of scales that the tile's rows lie in, and then the tokens.
#pragma once
#include "shared.cuh"

constexpr int ROWS_IN_LINE = 4, PART_BOX_BYTES = WEIGHT_ROWS / ROWS_IN_LINE * SLICE_BYTES;
constexpr int SCALE_ROWS = 256, SCALE_LINES = 8, SCALE_BOX_BYTES = SCALE_LINES * SLICE_BYTES;
constexpr int SCALES_AT = WIDENING * PART_BOX_BYTES;
static_assert(WIDENING == 2 && WEIGHT_ROWS == TILE_N, "a slice has two parts, and a tile whole bands");

// How many blocks of scales a tile needs, given its first row in its expert.
DEVICE int scale_boxes(u32 row) { return SCALE_ROWS % WEIGHT_ROWS && row % SCALE_ROWS + WEIGHT_ROWS > SCALE_ROWS ? 2 : 1; }
