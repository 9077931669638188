// What a build fixes, and what a launch passes. `program.py` defines the macros and `plan.py` fills `Params`.
//
// P is the operand on wgmma's 64-row side and Q the other: tokens and weights, or the reverse when SWAPPED.
#pragma once
#include "ptx.cuh"

constexpr int SLICE_BYTES = 128;  // of K: one row of a swizzled tile, and the step of promotion
constexpr int TEAM = PING_PONG ? 1 : CONSUMERS / K_SHARERS;  // warpgroups that share the rows of one tile
constexpr int TILE_P = 64 * BANDS * TEAM;  // a launch may use fewer rows; the rest hold rubbish and are not stored
constexpr int THREADS = 128 * CONSUMERS + (CONSUMER_REGISTERS ? 128 : 64);
constexpr int TILE_M = SWAPPED ? TILE_Q : TILE_P;
constexpr int TILE_N = SWAPPED ? TILE_P : TILE_Q;
constexpr int CHUNKS = TILE_Q / MMA_N;
constexpr bool MX = WIDENING > 1;  // one slice of packed weights goes with WIDENING slices of tokens
constexpr bool BLOCK_SCALED = SCALE_SPAN > 0;
constexpr int SPAN = BLOCK_SCALED ? SCALE_SPAN : 8;  // this many rows of W in a tile always share a block's scale
constexpr bool SCALED_AT_END = FP8 && !BLOCK_SCALED;

// A thread's share of its warpgroup's sums. In each band, element 4 * j + 2 * h + i is at
// P row 16 * warp + 8 * h + lane / 4 and Q row 8 * j + 2 * (lane % 4) + i.
using Sums = float[BANDS][TILE_Q / 2];

// Division of a number below 2^31 by a multiplication and a shift.
struct Divisor {
  u32 value, multiplier, shift;

  DEVICE u32 quotient(u32 number) const { return (__umulhi(number, multiplier) + number) >> shift; }
};

struct Params {
  u16* d;
  const float* scale_a;
  const float* scale_w;
  const u16* bias;
  const char* w;
  i64 stride_w_bytes, stride_d;
  u64 policy_w, policy_a;

  int prefetch_rows_each, prefetch_rows, prefetch_bytes;
  int m, n, k_bytes, tile_m, tile_n, last_m, last_n;
  int scale_a_step, scale_w_step, scale_a_k_step, scale_w_k_step;

  // The ring, and the places of all else in shared memory.
  int stages, slice_stride, q_offset, expected_bytes;
  int outbox_offset, factors_offset, block_scales_offset, barriers_offset;
  int skipped_stages, skipped_parity;

  // The cluster. The three tables give four bits for each rank.
  int cluster_n, cluster_m, splits;
  u32 place_n_table, place_m_table, split_table, column_mask;
  int share_a, share_w;
  int k_tiles_each, k_tiles_over;

  // The schedule, in tiles of whole clusters.
  int slots, clusters, along_m, fast_tiles, slow_tiles, strip_height, last_group, snake;
  Divisor strip_slots, group_slots, group_width, last_width;

  DEVICE bool has_one_scale() const { return !(scale_a_step | scale_w_step); }
};
