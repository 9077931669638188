// A tile's sums, scaled and rounded to 16 bits, in shared memory with a line for each token. From there on, an epilogue
// is the same whether or not the operands are swapped.
#pragma once
#include "epilogue.cuh"
#include "expert_scheduler.cuh"
#if REPACKED
#include "marlin_layout.cuh"
#include "marlin_rows.cuh"  // from the dense kernel
#endif

constexpr int TEAM_THREADS = 128 * TEAM;
constexpr bool APPLIES_WEIGHTS = WEIGHTED_ROWS && !GATED && !GROUPED;

struct Staging {
  static constexpr int PITCH = 2 * TILE_N + 16;  // the padding puts eight lines in different banks
  static constexpr int LINES = DIRECT ? 0 : (TILE_M + 15) / 16 * 16;

  const Params& p;
  u32 base = Shared{p}.staging();

  DEVICE u32 at(int row, int column) const { return base + row * PITCH + 2 * column; }
  DEVICE u32 mark(int row) const { return at(LINES, 0) + 32 + 4 * row; }  // a word that the epilogue may use

  DEVICE void write_tile(const ExpertTile& tile) const {
    const int fields[] = {tile.expert, tile.index, tile.m, tile.rows, tile.n};
    UNROLLED for (int i = 0; i < 5; ++i) store_shared_int(at(LINES, 0) + 4 * i, fields[i]);
  }

  DEVICE ExpertTile tile() const {
    const uint4 first = load_shared_words(at(LINES, 0));
    return {int(first.x), int(first.y), int(first.z), int(first.w), load_shared_int(at(LINES, 0) + 16)};
  }

  // Lanes 8 * i to 8 * i + 7 address the rows of matrix i.
  DEVICE void fill(const Accumulators& accum, int member) const {
    const int lane = threadIdx.x % 32;
    UNROLLED for (int index = 0; index < BANDS; ++index) {
      const Band<HAS_BIASES ? Apply::ALL : Apply::VECTOR_SCALES> band(p, member * BANDS + index);
      UNROLLED for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        const Rounded out = band.round(accum[index] + 8 * fragment, fragment);
#if REPACKED  // Once transposed, each of a token's four lanes has the two rows that one quarter of the warp took.
        const int column = band.row / 64 * 64 + 16 * atom_of(lane % 4) + lane % 4 * 2;
        UNROLLED for (int j = 0; j < fragment_size(fragment) / 4; ++j)
          UNROLLED for (int h = 0; h < 2; ++h)
            store_shared_int(at(16 * fragment + 8 * j + lane / 4, column + 8 * h), transposed(out.matrices[j][h]));
#else
        const int in_p = band.row + (lane & 8), in_q = 16 * fragment + lane / 16 * 8;
        stmatrix<SWAPPED>(at((SWAPPED ? in_q : in_p) + lane % 8, SWAPPED ? in_p : in_q), out.matrices[0][0],
                          out.matrices[0][1], out.matrices[1][0], out.matrices[1][1]);
#endif
      }
    }
  }
};

// Multiplies a thread's accumulators by their tokens' factors, for an op whose epilogue applies no scales.
DEVICE void apply_token_factors(const Params& p, Accumulators& accum, int member) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  UNROLLED for (int band = 0; band < BANDS; ++band)
    UNROLLED for (int at = 0; at < TILE_Q / 2; ++at) {
      const int in_p = 64 * (member * BANDS + band) + 16 * warp + at / 2 % 2 * 8 + lane / 4;
      const int in_q = at / 4 * 8 + lane % 4 * 2 + at % 2;
      accum[band][at] *= load_shared(Shared{p}.token_scales() + 4 * (SWAPPED ? in_q : in_p));
    }
}

// For one whole warp. It tells the consumers each tile, and brings the scales or biases for finished accumulators.
// One tile at a time has these and the staging area, so teams that take turns can share them.
DEVICE void announce_tiles(const Params& p, const MoeParams& l) {
  constexpr int OF_WEIGHTS = (TILE_N + 31) / 32, OF_TOKENS = (TILE_M + 31) / 32;
  const Shared shared{p};
  const int lane = threadIdx.x % 32;
  ExpertScheduler scheduler{p, l};
  const ExpertTile& tile = scheduler.tile;
  grid_dependency_wait();
  for (u32 count = 0; scheduler.next(); ++count) {
    float of_weights[OF_WEIGHTS], of_tokens[OF_TOKENS];
    if constexpr (SCALED_AT_END) {
      const float* scales = GATED ? l.scale_w13 : l.scale_w2;
      const int first = tile.expert * ExpertTile::expert_rows(p);
      UNROLLED for (int i = 0; i < OF_WEIGHTS; ++i)
        of_weights[i] = scales[l.by_channel ? first + tile.weight_row(p, 32 * i + lane) : tile.expert];
      UNROLLED for (int i = 0; i < OF_TOKENS; ++i) {
        const int row = tile.m + min(32 * i + lane, tile.rows - 1);
        of_tokens[i] = GATED ? l.x_scales()[l.row_tokens()[row]] : l.h_scales()[row];
      }
    }
    if constexpr (HAS_BIASES) {
      const float* biases = GATED ? l.biases_w13() : l.biases_w2();
      const int rows = ExpertTile::expert_rows(p);
      UNROLLED for (int i = 0; i < OF_WEIGHTS; ++i) {
#if REPACKED  // Marlin's biases are bf16, in an order of their own.
        const int place = tile.expert * rows + marlin_channel_place(tile.weight_row(p, marlin_row(32 * i + lane)));
        of_weights[i] = biases ? widen<false>(reinterpret_cast<const u16*>(biases)[place]) : 0;
#else
        of_weights[i] = biases ? biases[tile.expert * rows + min((tile.n << GATED) + 32 * i + lane, rows - 1)] : 0;
#endif
      }
    }
    if constexpr (APPLIES_WEIGHTS)
      UNROLLED for (int i = 0; i < OF_TOKENS; ++i)
        of_tokens[i] = (SCALED_AT_END ? of_tokens[i] : 1) * l.weight_of(tile.m + min(32 * i + lane, tile.rows - 1));
    shared.factors_empty().wait(~count & 1);
    if constexpr (SCALED_AT_END || HAS_BIASES)
      fill<TILE_N>(HAS_BIASES ? shared.biases() : shared.weight_scales(), lane,
                   [&](int i) { return of_weights[(i - lane) / 32]; });
    if constexpr (SCALED_AT_END || APPLIES_WEIGHTS)
      fill<TILE_M>(shared.token_scales(), lane, [&](int i) { return of_tokens[(i - lane) / 32]; });
    if (!lane) Staging{p}.write_tile(tile);
    shared.factors_full(PING_PONG ? count & 1 : 0).arrive();
  }
}
