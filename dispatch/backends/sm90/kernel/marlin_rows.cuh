// Which weight rows a thread multiplies when the weight has Marlin's layout.
//
// An atom is 64 rows by 16 of K. It gives each lane 16 bytes: one word for each block of 16 rows. If a warp took one
// block, its loads would all fall in a quarter of shared memory's banks. So each eight lanes of a warp take another
// block, and the warp reads every bank once. That permutes the rows of a band, which the epilogue undoes.
#pragma once
#include "params.cuh"

// The tile's weight row that wgmma sees as row `i`. Rows 2 * t and 2 * t + 1 stay neighbours.
DEVICE int marlin_row(int i) { return i ^ (i & 6) << 3; }

// Where a row's value is in a vector that has the order of Marlin's scales for whole channels.
DEVICE int marlin_channel_place(int row) { return row & ~30 | (row & 6) << 2 | (row & 24) >> 2; }
