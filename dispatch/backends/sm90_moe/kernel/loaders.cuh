// The warps that fill the pipeline: one for the weights, and one or two for the tokens and the block scales.
#pragma once
#include "block_scales.cuh"
#include "expert_scheduler.cuh"
#if REPACKED
#include "marlin_loader.cuh"
#else
using ScaleMaps = TensorMap;
#if WEIGHT_ONLY
#include "swizzled_loader.cuh"
#endif
#endif

constexpr int TOKEN_WARPS = GATED ? 2 : 1;
constexpr int TOKEN_SLICES = SLICES * WIDENING;  // in a stage

// For one thread.
DEVICE void load_weights(const Params& p, const MoeParams& l, const TensorMap& map_w, const ScaleMaps& map_scales) {
  const Shared shared{p};
  PipelineState at{0, 1};
  for (ExpertScheduler scheduler{p, l}; scheduler.next();) {
#if WEIGHT_ONLY
    const WeightLoader loader(p, map_w, map_scales, scheduler.tile.expert, scheduler.tile.n);
    ROLLED for (int k = 0; k < p.k_tiles_each; ++k, at.advance(p)) {
      shared.empty(at.stage).wait_or_trap(at.parity);
      loader.load(shared, at.stage, k);
    }
#else
    const int row = scheduler.tile.expert * ExpertTile::expert_rows(p) + scheduler.tile.n;
    ROLLED for (int k = 0; k < p.k_tiles_each; ++k, at.advance(p)) {
      const Barrier full = shared.full(at.stage);
      shared.empty(at.stage).wait_or_trap(at.parity);
      full.arrive_expecting(SLICES * WEIGHT_ROWS * SLICE_BYTES);
      UNROLLED for (int s = 0; s < SLICES; ++s) {
        const u32 to = shared.slice(at.stage, s) + (SWAPPED ? 0 : p.q_offset);
        const int column = (k * SLICES + s) * SLICE_ELEMENTS;
        if constexpr (W13_ORDER == GATE_FIRST) {
          tma_load(to, map_w, column, row, full.address, p.policy_w);
          if constexpr (GATED) tma_load(to + WIDTH * SLICE_BYTES, map_w, column, row + p.n, full.address, p.policy_w);
        } else {
          UNROLLED for (int i = 0; i < WEIGHT_ROWS; i += BOX_ROWS)
            tma_load(to + i * SLICE_BYTES, map_w, column, row + i + ExpertTile::shift(p, scheduler.tile.n, i),
                     full.address, p.policy_w);
        }
      }
    }
#endif
  }
  if constexpr (TRAP_WAITS)
    ROLLED for (int left = p.stages; left; --left, at.advance(p)) shared.empty(at.stage).wait_or_trap(at.parity);
}

// One stage of one tile, for a warp that loads tokens.
struct Stage {
  const Params& p;
  const Shared& shared;
  const ExpertTile& tile;
  const PipelineState& at;
  int first_slice, lane;

  DEVICE u32 tokens(int s) const {
    if constexpr (REPACKED) return shared.slice(at.stage, 0) + p.q_offset + s * TILE_M * SLICE_BYTES;
    return shared.slice(at.stage, s / WIDENING) + (SWAPPED ? p.q_offset : 0) + s % WIDENING * TILE_M * SLICE_BYTES;
  }

  DEVICE u32 scale_blocks() const { return u32(p.k_bytes) / SLICE_BYTES; }
  // A slice past the end of K holds zeros, and takes the last scale again.
  DEVICE u32 scale_block(int s) const { return min(u32(first_slice + s), scale_blocks() - 1); }

  DEVICE void load_weight_scales(const float* scales) const {
    ROLLED for (u32 i = lane; i < SLICES * SPANS; i += 32) {
      const u32 row = u32(tile.expert * ExpertTile::expert_rows(p) + tile.weight_row(p, i % SPANS * SPAN)) / SCALE_BLOCK;
      cp_async_word(shared.weight_block_scales(at.stage, i / SPANS, at.parity ^ 1) + 4 * (i % SPANS),
                    scales + u64(row) * scale_blocks() + scale_block(i / SPANS));
    }
  }
};

// TMA cannot gather, so each lane copies 16 bytes to where the 128-byte swizzle puts them. Of each eight rows, warp 0
// takes the first four and warp 1 the others. Rows with no token and columns past K are filled with zeros.
struct GatheredTokens {
  static constexpr int HELD = (TILE_M + 31) / 32, ARRIVALS = 32 * TOKEN_WARPS;
  int tokens[HELD];  // of rows lane, lane + 32 and so on, or -1

  DEVICE GatheredTokens(const MoeParams& l, const ExpertTile& tile, int lane) {
    UNROLLED for (int i = 0; i < HELD; ++i)
      tokens[i] = 32 * i + lane < tile.rows ? load_from_l2(l.row_tokens() + tile.m + 32 * i + lane) : -1;
  }

  DEVICE void load(const MoeParams& l, const TensorMap&, const Stage& stage, int warp) const {
    const Params& p = stage.p;
    const int lane = stage.lane, row = 4 * warp + lane / 8, piece = lane % 8;
    const u32 stride = FP8 ? l.k : 2 * l.stride_x;
    ROLLED for (int s = 0; s < TOKEN_SLICES; ++s) {
      const int column = (stage.first_slice + s) * SLICE_BYTES + 16 * piece;
      const bool inside = column < (WEIGHT_ONLY ? 2 * l.k : p.k_bytes);
      const u8* from = (FP8 ? l.x8() : reinterpret_cast<const u8*>(l.x)) + (inside ? column : 0);
      const u32 to = stage.tokens(s) + row * SLICE_BYTES + 16 * (piece ^ row);
      UNROLLED for (int first = 0; first < TILE_M; first += 8) {
        const int token = __shfl_sync(~0u, tokens[first / 32], first % 32 + row);
        cp_async_16(to + first * SLICE_BYTES, from + u64(u32(max(token, 0))) * stride, inside && token >= 0 ? 16 : 0);
      }
      if (BLOCK_SCALED && warp)
        UNROLLED for (int i = 0; i < HELD; ++i)
          if (tokens[i] >= 0)
            cp_async_word(stage.shared.token_block_scales(stage.at.stage, s) + 4 * (32 * i + lane),
                          l.x_scales() + (tokens[i] * stage.scale_blocks() + stage.scale_block(s)));
    }
    if (BLOCK_SCALED && !warp) stage.load_weight_scales(l.scale_w13);
    stage.shared.full(stage.at.stage).arrive_after_copies();
  }
};

// Rows that already lie together. Those past the expert's last are loaded too, and their results are not stored.
struct ContiguousTokens {
  static constexpr int ARRIVALS = 1 + 32 * BLOCK_SCALED;

  DEVICE ContiguousTokens(const MoeParams&, const ExpertTile&, int) {}

  DEVICE void load(const MoeParams& l, const TensorMap& map_a, const Stage& stage, int) const {
    const Barrier full = stage.shared.full(stage.at.stage);
    if (elect_one()) {
      full.arrive_expecting(TOKEN_SLICES * TILE_M * (SLICE_BYTES + 4 * BLOCK_SCALED));
      UNROLLED for (int s = 0; s < TOKEN_SLICES; ++s) {
        tma_load(stage.tokens(s), map_a, (stage.first_slice + s) * SLICE_ELEMENTS, stage.tile.m, full.address,
                 stage.p.policy_a);
        if constexpr (BLOCK_SCALED)
          cp_async_bulk(stage.shared.token_block_scales(stage.at.stage, s),
                        l.h_scales() + i64(stage.scale_block(s)) * l.max_rows + stage.tile.m, 4 * TILE_M, full.address);
      }
    }
    if constexpr (BLOCK_SCALED) stage.load_weight_scales(l.scale_w2), full.arrive_after_copies();
    __syncwarp();
  }
};

// For one whole warp.
template <typename Tokens>
DEVICE void load_tokens(const Params& p, const MoeParams& l, const TensorMap& map_a, int warp) {
  const Shared shared = Shared::pinned(p);
  const int lane = threadIdx.x % 32;
  PipelineState at{0, 1};
  ExpertScheduler scheduler{p, l};
  grid_dependency_wait();
  while (scheduler.next()) {
    const Tokens tokens(l, scheduler.tile, lane);
    ROLLED for (int k = 0; k < p.k_tiles_each; ++k, at.advance(p)) {
      shared.empty(at.stage).wait(at.parity);
      tokens.load(l, map_a, Stage{p, shared, scheduler.tile, at, k * TOKEN_SLICES, lane}, warp);
    }
  }
  cp_async_wait_all();
}
