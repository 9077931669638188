// What all kernels of a layer are told, and the scratch memory through which they hand work on.
//
// A pair is one token with one of its experts. The route kernel gives each pair a row, so that an expert's rows are
// neighbours. Which of them a pair gets may differ from run to run, but no result depends on it.
#pragma once
#include "conversions.cuh"
#include "memory.cuh"

#include "moe_param_fields.cuh"  // generated from the list in `params.py`

constexpr int SCALE_BLOCK = 128;
// An expert's output may be past fp16's range until the router's weight is applied, so in fp16 the down kernel applies
// that before it rounds, as the engines do. In bf16 the sum applies it.
constexpr bool WEIGHTED_ROWS = FP16;

// Some neighbouring tiles of tokens that belong to one expert. The table has a copy of it for each of those tiles.
struct alignas(16) Run {
  int expert, first_tile, first_row, end_row;
};

struct MoeParams : MoeParamFields {
  template <typename T>
  DEVICE T* at(i64 offset) const { return reinterpret_cast<T*>(scratch + offset); }

  DEVICE int* tile_count() const { return at<int>(0); }
  DEVICE int* row_count() const { return at<int>(4); }
  DEVICE Run* runs() const { return at<Run>(runs_at); }
  DEVICE int* row_tokens() const { return at<int>(row_tokens_at); }
  DEVICE int* pair_rows() const { return at<int>(pair_rows_at); }  // -1 for a pair with no expert here
  DEVICE int* gated_counts() const { return at<int>(gated_counts_at); }
  DEVICE int* sum_counts() const { return at<int>(sum_counts_at); }

  // MXFP4's scales come by TMA, so its biases are passed in their fields. Either may be null.
  DEVICE const float* biases_w13() const { return scale_w13; }
  DEVICE const float* biases_w2() const { return scale_w2; }

  // The router's weight for a row. The route kernel must have ended.
  DEVICE float weight_of(int row) const {
    i64 pair = i64(load_from_l2(row_tokens() + row)) * top_k;
    ROLLED for (int left = top_k - 1; left && load_from_l2(pair_rows() + pair) != row; --left) ++pair;
    return topk_weights[pair];
  }

  // x is the tokens, h the gated rows, and y the down GEMM's rows.
  DEVICE u8* x8() const { return at<u8>(x8_at); }
  DEVICE float* x_scales() const { return at<float>(x_scales_at); }  // [token][block of K]
  DEVICE u16* h() const { return at<u16>(h_at); }
  DEVICE u8* h8() const { return at<u8>(h8_at); }
  DEVICE float* h_scales() const { return at<float>(h_scales_at); }  // [block of N][row], for bulk copies
  DEVICE u16* y() const { return at<u16>(y_at); }
};
