// From the accumulators to global memory, through the staging area or, if DIRECT, past it.
// Each epilogue is run by the whole team, and offers:
//   store(accum, tile)
//   drain()             Before the block ends.
//
// Where a step needs several blocks' tiles, each counts itself in once it has stored, and the last one takes the step.
// It reads all tiles back in a fixed order, so the result does not depend on which block that is.
#pragma once
#include "activations.cuh"
#include "lane_rows.cuh"
#include "quantize.cuh"
#include "staging.cuh"
#include "sum.cuh"

struct Team {
  const Params& p;
  const MoeParams& l;
  int team, member;
  const Staging staging{p};

  DEVICE int thread() const { return 128 * member + threadIdx.x % 128; }
  DEVICE void sync() const { named_sync(2 + team, TEAM_THREADS); }
  DEVICE void drain() const {}

  DEVICE void store_directly(const Accumulators& accum, const ExpertTile& tile, u16* to, i64 stride) const {
    for_each_band(p, accum, member, tile, [&](const LaneRows& rows) {
      UNROLLED for (int piece = 0; piece < WIDTH / PIECE; ++piece) {
        uint4 pairs[2];
        rows.round(piece, pairs);
        const int column = tile.n + rows.column(piece);
        UNROLLED for (int h = 0; h < 2; ++h)
          if (const uint4 vector = transposed_in_quad(pairs[h]); rows.row(h) < tile.rows && column < p.n)
            *reinterpret_cast<uint4*>(to + (tile.m + rows.row(h)) * stride + column) = vector;
      }
    });
  }
};

DEVICE float clamped_swiglu(float gate, float up) {
  constexpr float ALPHA = 1.702f, LIMIT = 7;
  gate = gate > LIMIT ? LIMIT : gate;  // unlike fminf, these keep NaN
  up = up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up;
  return __fdividef(gate, 1 + __expf(-ALPHA * gate)) * (up + 1);
}

DEVICE uint4 gate(uint4 gates, uint4 ups) {
  Vector8 gated(gates);
  const Vector8 up(ups);
  UNROLLED for (int i = 0; i < 8; ++i)
    gated.values[i] = MXFP4 ? clamped_swiglu(gated.values[i], up.values[i])
                            : activated<ACTIVATION>(gated.values[i]) * up.values[i];
  return gated.as_16_bits();
}

// Gate-up: the activation of the gate, times up. It is quantised here if the tile holds all that shares a scale, or if
// the scale is fixed.
struct GatedEpilogue : Team {
  static constexpr bool IN_TILE = BLOCK_SCALED && WIDTH == SCALE_BLOCK;

  const Quantizer quantizer = Quantizer::of_gated_rows(l);
  const bool fixed = SCALED_AT_END && l.fixed_scale_h;
  const float fixed_scale = fixed ? *l.fixed_scale_h : 1;

  DEVICE void store(const Accumulators& accum, const ExpertTile& tile) const {
    if constexpr (DIRECT)
      for_each_band(p, accum, member, tile, [&](const LaneRows& rows) { from_registers(rows, tile); });
    else
      through_staging(accum, tile);
    if (FUSED && FP8 && !IN_TILE && !fixed) quantize_if_last(tile);
  }

  // `amax` is that of the token's whole row of the tile.
  DEVICE void store_eight(uint4 gated, float amax, i64 row, int column) const {
    if (IN_TILE || fixed)
      quantizer.store(Vector8(gated), IN_TILE ? amax * (1 / E4M3_MAX) : fixed_scale, row, column);
    else
      *reinterpret_cast<uint4*>(l.h() + row * l.n + column) = gated;
  }

  DEVICE void through_staging(const Accumulators& accum, const ExpertTile& tile) const {
    constexpr int LANES = WIDTH / 8;  // for each token
    staging.fill(accum, member);
    sync();
    const int column = thread() % LANES * 8;
    _Pragma("unroll 2") for (int first = 0; first < tile.rows; first += TEAM_THREADS / LANES) {
      const int own = first + thread() / LANES, row = min(own, tile.rows - 1);
      const uint4 gated = gate(load_shared_words(staging.at(row, column)), load_shared_words(staging.at(row, WIDTH + column)));
      const float amax = IN_TILE ? amax_across(LANES, Vector8(gated).amax()) : 0;
      if (own == row) store_eight(gated, amax, tile.m + row, tile.n + column);
    }
  }

  DEVICE void from_registers(const LaneRows& rows, const ExpertTile& tile) const {
    constexpr int PIECES = DIRECT ? WIDTH / PIECE : 1;
    uint4 gated[2][PIECES];
    UNROLLED for (int piece = 0; piece < PIECES; ++piece) {
      uint4 gates[2], ups[2];
      rows.round(piece, gates), rows.round(PIECES + piece, ups);
      UNROLLED for (int h = 0; h < 2; ++h) gated[h][piece] = transposed_in_quad(gate(gates[h], ups[h]));
    }
    UNROLLED for (int h = 0; h < 2; ++h) {
      float amax = 0;
      if constexpr (IN_TILE) {
        UNROLLED for (const uint4& vector : gated[h]) amax = fmaxf(amax, Vector8(vector).amax());
        amax = amax_across(4, amax);
      }
      if (rows.row(h) < tile.rows)
        UNROLLED for (int piece = 0; piece < PIECES; ++piece)
          store_eight(gated[h][piece], amax, tile.m + rows.row(h), tile.n + rows.column(piece));
    }
  }

  DEVICE void quantize_if_last(const ExpertTile& tile) const {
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

// Down, or a grouped GEMM: each line is one bulk copy, which goes out during the next tile.
struct RowsEpilogue : Team {
  DEVICE void store(const Accumulators& accum, const ExpertTile& tile) const {
    u16* const to = GROUPED ? l.d : l.y();
    const i64 stride = GROUPED ? l.stride_d : l.k;
    if constexpr (DIRECT) return store_directly(accum, tile, to, stride);
    if constexpr (!PING_PONG) drain(), sync();
    staging.fill(accum, member);
    fence_proxy_async();
    sync();
    const int warps = TEAM_THREADS / 32;  // a warp issues its lanes' copies one by one, so all warps get some
    ROLLED for (int row = thread() / 32 + thread() % 32 * warps; row < tile.rows; row += TEAM_THREADS)
      store_in_bulk(to + (tile.m + row) * stride + tile.n, staging.at(row, 0), 2 * min(WIDTH, p.n - tile.n));
    if constexpr (PING_PONG) drain();
  }

  DEVICE void drain() const { tma_store_wait<0>(); }
};

// Down, with the weighted sum over each token's experts.
struct SumEpilogue : Team {
  DEVICE void store(const Accumulators& accum, const ExpertTile& tile) const {
    const int first_token = token_of(tile, thread());  // on its way while the tile is stored
    if constexpr (DIRECT) {
      store_directly(accum, tile, l.y(), l.k);
    } else {
      staging.fill(accum, member);
      sync();
      for_each_eight(tile, [&](int row, int column) {
        *reinterpret_cast<uint4*>(l.y() + i64(tile.m + row) * l.k + tile.n + column) =
            load_shared_words(staging.at(row, column));
      });
    }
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
      if (const int token = load_shared_int(staging.mark(row)); token >= 0) sum_eights<1>(l, token, tile.n + column, 0);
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
