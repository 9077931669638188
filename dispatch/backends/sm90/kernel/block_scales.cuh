// The scales of fp8_block are loaded into each pipeline stage along with its tiles.
// Each single-word copy takes shared-memory bandwidth from the tensor cores, so bulk copies are used where possible.
#pragma once
#include "scheduler.cuh"
#include "shared.cuh"

constexpr int SPANS = (TILE_N + SPAN - 1) / SPAN;

// Loads one tile's scales, stage by stage. The whole warp must call it.
template <typename Tile>
DEVICE void load_block_scales(const Params& p, const ClusterCoord& coord, const Tile& tile, PipelineState& at,
                              int lane) {
  const Shared shared = Shared::pinned(p);
  const bool aligned = (u64(p.scale_a + tile.m) | 4 * p.scale_a_k_step) % 16 == 0;
  const bool in_bulk = aligned && p.scale_a_step == 1 && tile.m + p.tile_m <= tile.m_end(p);
  const u32 last = (p.k_bytes - 1) / SLICE_BYTES;
  u32 slice = coord.first_k_tile(p) * SLICES;
  ROLLED for (int left = coord.k_tiles(p); left; --left, at.advance(p), slice += SLICES) {
    const Barrier full = shared.full(at.stage);
    shared.empty(at.stage).wait(at.parity);
    // The weights' scales are double-buffered by pipeline phase, so the rest of this phase's places are all free.
    if (!at.stage || left == coord.k_tiles(p))
      ROLLED for (u32 i = lane; i < min(left, p.stages - at.stage) * SLICES * SPANS; i += 32) {
        const i64 row = WEIGHT_ROW(p, tile.n, i % SPANS * SPAN) / 128, column = min(slice + i / SPANS, last);
        const u32 to = shared.weight_block_scales(at.stage, i / SPANS, at.parity ^ 1) + 4 * (i % SPANS);
        cp_async_word(to, p.scale_w + row * p.scale_w_step + column * p.scale_w_k_step);
      }
    if (elect_one()) full.arrive_expecting(in_bulk ? SLICES * 4 * p.tile_m : 0);
    UNROLLED for (int s = 0; s < SLICES; ++s) {
      const u32 to = shared.token_block_scales(at.stage, s);
      const float* from = p.scale_a + u64(min(slice + s, last)) * u32(p.scale_a_k_step);
      if (!in_bulk) {
        ROLLED for (int row = lane; row < min(p.tile_m, tile.m_end(p) - tile.m); row += 32)
          cp_async_word(to + 4 * row, from + u64(u32(tile.m + row)) * u32(p.scale_a_step));
      } else if (elect_one()) {
        cp_async_bulk(to, from + tile.m, 4 * p.tile_m, full.address);
      }
    }
    full.arrive_after_copies();
  }
}

// The scales in one consumer thread's rows and columns. A stage's units come slice by slice, then band by band.
struct BlockScales {
  float2 tokens[SWAPPED ? MMA_N / 8 : 1];
  alignas(16) float weights[SWAPPED ? 1 : (SPANS + 3) / 4 * 4];

  // Reads the scales that differ from those of the unit before.
  DEVICE void read(const Shared& shared, const PipelineState& at, int member, int unit) {
    const int slice = unit / (BANDS * CHUNKS), band = unit / CHUNKS % BANDS, chunk = unit % CHUNKS;
    const u32 of_tokens = shared.token_block_scales(at.stage, slice);
    const u32 of_weights = shared.weight_block_scales(at.stage, slice, at.parity);
    const int lane = threadIdx.x % 32, row = (member * BANDS + band) * 64 + threadIdx.x % 128 / 32 * 16;
    if constexpr (SWAPPED) {
      if (!chunk) weights[0] = load_shared(of_weights + 4 * (row / SPAN));
      if (!band || CHUNKS > 1)
        UNROLLED for (int j = 0; j < MMA_N / 8; ++j)
          tokens[j] = load_shared2(of_tokens + 4 * (chunk * MMA_N + 8 * j + lane % 4 * 2));
    } else if (!chunk) {
      tokens[0] = {load_shared(of_tokens + 4 * (row + lane / 4)), load_shared(of_tokens + 4 * (row + lane / 4 + 8))};
      if (!band) UNROLLED for (int j = 0; j < SPANS; j += 4) read_weights(of_weights, j);
    }
  }

  DEVICE void read_weights(u32 first, int j) {
    if (SPANS - j == 1) weights[j] = load_shared(first + 4 * j);
    if (SPANS - j == 2) *reinterpret_cast<float2*>(weights + j) = load_shared2(first + 4 * j);
    if (SPANS - j > 2) *reinterpret_cast<float4*>(weights + j) = load_shared4(first + 4 * j);
  }

  DEVICE float of(int unit, int i) const {
    const float2 pair = tokens[SWAPPED ? i / 4 : 0];
    const float weight = weights[SWAPPED ? 0 : (unit % CHUNKS * MMA_N + i / 4 * 8) / SPAN];
    return ((SWAPPED ? i % 2 : i / 2 % 2) ? pair.y : pair.x) * weight;
  }
};
