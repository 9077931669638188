// Rows of 16-bit values to e4m3. A group is what shares a scale: 128 values with block scales, and else a whole row.
#pragma once
#include "moe_params.cuh"

struct Quantizer {
  static constexpr int LANES = BY_BLOCKS ? SCALE_BLOCK / 8 : 32;

  const u16* from;
  i64 from_stride;
  u8* to;
  int width;
  float* scales;
  i64 row_step, group_step;  // of the scales
  const float* fixed_scale;

  DEVICE static Quantizer of_tokens(const MoeParams& l) {
    return {l.x, l.stride_x, l.x8(), l.k, l.x_scales(), BY_BLOCKS ? l.k / SCALE_BLOCK : 1, 1, l.fixed_scale_x};
  }

  DEVICE static Quantizer of_gated_rows(const MoeParams& l) {
    return {l.h(), l.n, l.h8(), l.n, l.h_scales(), 1, l.max_rows, l.fixed_scale_h};
  }

  DEVICE int groups() const { return BY_BLOCKS ? width / SCALE_BLOCK : 1; }

  // Whole warps share the work: this is `thread` of `threads`. It covers `count` groups of each of `rows` rows.
  DEVICE void run(int first_row, int rows, int first_group, u32 count, u32 thread, u32 threads) const {
    const u32 items = rows * count, lane = thread % 32;
    for (u32 first = thread / 32 * (32 / LANES); first < items; first += threads / LANES) {
      const u32 item = min(first + lane / LANES, items - 1);  // lanes with none of their own repeat the last
      const i64 row = first_row + item / count;
      if constexpr (BY_BLOCKS) {
        const int group = first_group + item % count, column = group * SCALE_BLOCK + lane % LANES * 8;
        store_block(Vector8(load4_from_l2(from + row * from_stride + column)), row, column, true);
      } else {
        whole_row(row, lane);
      }
    }
  }

  // For a whole warp, in which each 16 lanes hold one group.
  DEVICE void store_block(const Vector8& vector, i64 row, int column, bool stores) const {
    const float scale = amax_across(LANES, vector.amax()) * (1 / E4M3_MAX);
    if (stores) store(vector, scale, row, column);
  }

  // The first eight of a group bring its scale.
  DEVICE void store(const Vector8& vector, float scale, i64 row, int column) const {
    *reinterpret_cast<uint2*>(to + row * width + column) = vector.as_e4m3(scale);
    if (!(BY_BLOCKS ? column % SCALE_BLOCK : column)) scales[row * row_step + column / SCALE_BLOCK * group_step] = scale;
  }

  DEVICE void whole_row(i64 row, int lane) const {
    float amax = SMALLEST_AMAX;
    if (!fixed_scale) walk(row, lane, [&](const Vector8& vector, int) { amax = fmaxf(amax, vector.amax()); });
    const float scale = fixed_scale ? *fixed_scale : amax_across(32, amax) * (1 / E4M3_MAX);
    walk(row, lane, [&](const Vector8& vector, int column) { store(vector, scale, row, column); });
  }

  template <typename Visit>
  DEVICE void walk(i64 row, int lane, Visit visit) const {
    constexpr int IN_FLIGHT = 8, STEP = 32 * 8;
    ROLLED for (int first = 8 * lane; first < width; first += IN_FLIGHT * STEP) {
      uint4 packed[IN_FLIGHT];
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i)
        packed[i] = load4_from_l2(from + row * from_stride + min(first + i * STEP, width - 8));
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i)
        if (first + i * STEP < width) visit(Vector8(packed[i]), first + i * STEP);
    }
  }
};
