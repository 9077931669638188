// LoRA's expand step in the GEMM's epilogue: accum[token, n] += shrunk[token, slice] . B[slice][id, n].
//
// A warp multiplies all its tokens by each adapter that one of them has, and keeps only each token's own result.
// So no other slot is read, and a NaN in one adapter stays with that adapter's tokens.
#pragma once
#include "adapters.cuh"
#include "scheduler.cuh"
#include "shared.cuh"

// The ids of the tile's tokens follow their scales in shared memory.
DEVICE u32 id_address(const Params& p, int token) { return Shared{p}.token_scales() + 4 * (TILE_M + token); }
DEVICE u32 staged_id(const Params& p, int token) { return __float_as_uint(load_shared(id_address(p, token))); }

// The lowest id that any lane holds, from `least` on.
template <int COUNT>
DEVICE u32 next_adapter(const u32 (&ids)[COUNT], u32 least) {
  u32 own = NO_ADAPTER, lowest;
  UNROLLED for (int i = 0; i < COUNT; ++i) own = ids[i] >= least ? min(own, ids[i]) : own;
  asm volatile("redux.sync.min.u32 %0, %1, 0xffffffff;" : "=r"(lowest) : "r"(own));
  return lowest;
}

// Loads the tile's adapter ids into shared memory, and prefetches its rows of B to L2. The whole warp must call it.
DEVICE void stage_ids(const Params& p, const DenseTile& tile, int lane) {
  u32 ids[(TILE_M + 31) / 32];
  UNROLLED for (int i = 0; i < TILE_M; i += 32) {
    const bool inside = i + lane < min(p.tile_m, p.m - tile.m);
    ids[i / 32] = inside ? adapter_of(p.ids, p.wide_ids, tile.m + i + lane, p.slots_of_adapters) : NO_ADAPTER;
  }
  UNROLLED for (int i = 0; i < TILE_M; i += 32)
    if (i + lane < TILE_M) store_shared(id_address(p, i + lane), __uint_as_float(ids[i / 32]));
  const int slice = min(lane, p.slices - 1);
  const int begin = max(p.slice_starts[slice], tile.n), end = min(p.slice_starts[slice + 1], tile.n + p.tile_n);
  ROLLED for (u32 adapter = next_adapter(ids, 0); adapter != NO_ADAPTER; adapter = next_adapter(ids, adapter + 1)) {
    if (lane == slice && begin < end)
      prefetch_to_l2(row_of_b(p, slice, adapter, begin), 2 * RANK * (end - begin), EVICT_NORMAL);
    __syncwarp();
  }
}

// Adds the adapters to one warp's accumulators in 16 P rows from `first_p` and GROUPS times 8 Q rows from `first_q`.
template <int GROUPS>
DEVICE void expand(const Params& p, float* accum, int first_p, int first_q, const DenseTile& tile) {
  constexpr int TOKEN_GROUPS = SWAPPED ? GROUPS : 2, WEIGHT_GROUPS = SWAPPED ? 2 : GROUPS;
  constexpr int AT_ONCE = LOADS_IN_FLIGHT / WEIGHT_GROUPS > 8 ? 8 : LOADS_IN_FLIGHT / WEIGHT_GROUPS;  // adapters
  const int lane = threadIdx.x % 32;
  const int first_token = SWAPPED ? first_q : first_p, first_n = tile.n + (SWAPPED ? first_p : first_q);
  u32 ids[SWAPPED ? 2 * GROUPS : 2];  // of the tokens that this thread has accumulators of
  UNROLLED for (int i = 0; i < (SWAPPED ? 2 * GROUPS : 2); ++i)
    ids[i] = staged_id(p, first_token + (SWAPPED ? i / 2 * 8 + lane % 4 * 2 + i % 2 : 8 * i + lane / 4));
  const u32 first_adapter = next_adapter(ids, 0);
  // Even with no adapter, so that the shrink kernel has ended when this one has.
  grid_dependency_wait();
  if (first_adapter == NO_ADAPTER) return;

  ROLLED for (int slice = 0; slice < p.slices; ++slice) {
    const int begin = max(p.slice_starts[slice], first_n) - first_n;
    const int end = min(p.slice_starts[slice + 1], tile.n + p.tile_n) - first_n;
    if (begin >= min(end, 8 * WEIGHT_GROUPS)) continue;
    ROLLED for (int first_r = 0; first_r < RANK; first_r += 16) {
      const int r = first_r + lane % 4 * 4;
      const bool in_rank = RANK % 16 == 0 || r < RANK;
      uint2 shrunk[TOKEN_GROUPS];
      UNROLLED for (int j = 0; j < TOKEN_GROUPS; ++j) {
        const int token = first_token + 8 * j + lane / 4;
        const u16* from = p.shrunk + (i64(tile.m + token) * p.slices + slice) * RANK + r;
        shrunk[j] = load_vector4_if(in_rank && staged_id(p, token) != NO_ADAPTER, from);
      }
      ROLLED for (u32 next = first_adapter; next != NO_ADAPTER;) {
        u32 adapters[AT_ONCE];
        uint2 b[AT_ONCE][WEIGHT_GROUPS];
        UNROLLED for (int i = 0; i < AT_ONCE; ++i) {
          const bool wanted = in_rank && next != NO_ADAPTER;
          const u16* from = row_of_b(p, slice, next, first_n + lane / 4) + r;
          UNROLLED for (int j = 0; j < WEIGHT_GROUPS; ++j)
            b[i][j] = load_vector4_if(wanted && 8 * j >= begin && 8 * j < end, from + 8 * j * RANK);
          adapters[i] = next, next = next_adapter(ids, max(next, next + 1));  // NO_ADAPTER stays as it is
        }
        UNROLLED for (int i = 0; i < AT_ONCE; ++i) {
          if (adapters[i] == NO_ADAPTER) break;
          const float late = HALF_OUT ? late_scale(p, adapters[i]) : 1;
          UNROLLED for (int j = 0; j < GROUPS; ++j) {
            float update[4] = {};
            if constexpr (SWAPPED)
              mma(update, b[i][0], b[i][WEIGHT_GROUPS - 1], shrunk[j % TOKEN_GROUPS]);
            else
              mma(update, shrunk[0], shrunk[TOKEN_GROUPS - 1], b[i][j % WEIGHT_GROUPS]);
            UNROLLED for (int at = 0; at < 4; ++at)
              if (ids[SWAPPED ? 2 * j + at % 2 : at / 2] == adapters[i]) accum[4 * j + at] += late * update[at];
          }
        }
      }
    }
  }
}
