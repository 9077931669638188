// From the staging area to global memory. Each epilogue is run by the whole team, and offers:
//   store(sums, tile)
//   drain()             Before the block ends.
//
// Where a step needs several blocks' tiles, each counts itself in once it has stored, and the last one takes the step.
// It reads all tiles back in a fixed order, so the result does not depend on which block that is.
#pragma once
#include "quantize.cuh"
#include "staging.cuh"
#include "sum.cuh"

struct Team {
  const Params& p;
  const Layer& l;
  int team, member;
  const Staging staging{p};

  DEVICE int thread() const { return 128 * member + threadIdx.x % 128; }
  DEVICE void sync() const { named_sync(2 + team, TEAM_THREADS); }
  DEVICE void drain() const {}
};

// In the order of `Activation`: SiLU, GELU, and GELU by tanh, which is a sigmoid too.
DEVICE float activate(float gate) {
  if constexpr (ACTIVATION == 1) return 0.5f * gate * (1 + erff(gate * 0.70710678f));
  const float argument = ACTIVATION == 0 ? gate : 1.59576912f * gate * fmaf(0.044715f * gate, gate, 1);
  return __fdividef(gate, 1 + __expf(-argument));
}

// Gate-up: the activation of the gate, times up, quantised for the down product.
struct GatedEpilogue : Team {
  static constexpr int LANES = WIDTH / 8;  // for each token
  static constexpr bool IN_TILE = BLOCK_SCALED && WIDTH == SCALE_BLOCK;

  DEVICE void store(const Sums& sums, const ExpertTile& tile) const {
    staging.fill(sums, member);
    sync();
    const Quantizer quantizer = Quantizer::of_gated_rows(l);
    const int column = thread() % LANES * 8;
    _Pragma("unroll 2") for (int first = 0; first < tile.rows; first += TEAM_THREADS / LANES) {
      const int own = first + thread() / LANES, row = min(own, tile.rows - 1);
      Eight gated(load_shared_words(staging.at(row, column)));
      const Eight up(load_shared_words(staging.at(row, WIDTH + column)));
      UNROLLED for (int i = 0; i < 8; ++i) gated.values[i] = activate(gated.values[i]) * up.values[i];
      if constexpr (IN_TILE)
        quantizer.store_block(Eight(gated.as_16_bits()), tile.m + row, tile.n + column, own == row);
      else if (own == row)
        *reinterpret_cast<uint4*>(l.h() + i64(tile.m + row) * l.n + tile.n + column) = gated.as_16_bits();
    }
    if constexpr (FUSED && FP8 && !IN_TILE) quantize_if_last(quantizer, tile);
  }

  DEVICE void quantize_if_last(const Quantizer& quantizer, const ExpertTile& tile) const {
    const int group = BLOCK_SCALED ? tile.n / SCALE_BLOCK : 0, tiles = (BLOCK_SCALED ? SCALE_BLOCK : l.n) / WIDTH;
    __threadfence();
    sync();
    if (!thread()) {
      store_shared_int(staging.mark(0), atomicAdd(l.gated_counts() + tile.index * quantizer.groups() + group, 1));
      __threadfence();
    }
    sync();
    if (load_shared_int(staging.mark(0)) == tiles - 1) quantizer.run(tile.m, tile.rows, group, 1, thread(), TEAM_THREADS);
  }
};

// Down, or a grouped product: each line is one bulk copy, which goes out during the next tile.
struct RowsEpilogue : Team {
  DEVICE void store(const Sums& sums, const ExpertTile& tile) const {
    if constexpr (!PING_PONG) drain(), sync();
    staging.fill(sums, member);
    fence_proxy_async();
    sync();
    u16* const to = (GROUPED ? l.d : l.y()) + tile.n;
    const int warps = TEAM_THREADS / 32;  // a warp issues its lanes' copies one by one, so all warps get some
    ROLLED for (int row = thread() / 32 + thread() % 32 * warps; row < tile.rows; row += TEAM_THREADS)
      store_in_bulk(to + (tile.m + row) * (GROUPED ? l.stride_d : i64(l.k)), staging.at(row, 0),
                    2 * min(WIDTH, p.n - tile.n));
    if constexpr (PING_PONG) drain();
  }

  DEVICE void drain() const { tma_store_wait<0>(); }
};

// Down, with the weighted sum over each token's experts.
struct SumEpilogue : Team {
  DEVICE void store(const Sums& sums, const ExpertTile& tile) const {
    const int first_token = token_of(tile, thread());  // on its way while the tile is stored
    staging.fill(sums, member);
    sync();
    for_each_eight(tile, [&](int row, int column) {
      *reinterpret_cast<uint4*>(l.y() + i64(tile.m + row) * l.k + tile.n + column) =
          load_shared_words(staging.at(row, column));
    });
    __threadfence();
    sync();
    ROLLED for (int row = thread(); row < tile.rows; row += TEAM_THREADS) {
      const int token = row == thread() ? first_token : token_of(tile, row);
      const int left = atomicSub(l.sum_counts() + i64(token) * l.sum_counters + tile.n / WIDTH, 1);
      store_shared_int(staging.mark(row), left == 1 ? token : -1);
      __threadfence();
    }
    sync();
    for_each_eight(tile, [&](int row, int column) {
      if (const int token = load_shared_int(staging.mark(row)); token >= 0) sum_eight(l, token, tile.n + column);
    });
  }

  DEVICE int token_of(const ExpertTile& tile, int row) const {
    return load_from_l2(l.row_tokens() + tile.m + min(row, tile.rows - 1));
  }

  template <typename Visit>
  DEVICE void for_each_eight(const ExpertTile& tile, Visit visit) const {
    ROLLED for (u32 item = thread(); item < tile.rows * (WIDTH / 8); item += TEAM_THREADS)
      if (const int column = item % (WIDTH / 8) * 8; tile.n + column < p.n) visit(item / (WIDTH / 8), column);
  }
};
