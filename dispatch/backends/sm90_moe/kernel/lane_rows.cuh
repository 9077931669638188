// A tile's accumulators on their way out with no staging area. Without swapped operands, four neighbouring lanes share a token,
// and each holds two of every eight columns. They trade pairs, so that each gets eight columns in a row.
#pragma once
#include "epilogue.cuh"
#include "expert_scheduler.cuh"

constexpr int PIECE = 32;  // the columns that four lanes hold eight of each
static_assert(!DIRECT || WEIGHT_ONLY || (!SWAPPED && WIDTH % PIECE == 0), "a token's lanes hold whole pieces");

// A thread's two tokens of one band.
struct LaneRows {
  const Band<Apply::VECTOR_SCALES> band;
  const float* accum;

  DEVICE int row(int half) const { return band.row + 8 * half + threadIdx.x % 32 / 4; }
  DEVICE static int column(int piece) { return PIECE * piece + threadIdx.x % 4 * 8; }

  // For each token, this lane's four pairs of a piece, scaled and rounded to 16 bits.
  // `transposed_in_quad` makes them the eight values from its `column` on.
  DEVICE void round(int piece, uint4 (&pairs)[2]) const {
    const Rounded low = band.round(accum + 16 * piece, 2 * piece), high = band.round(accum + 16 * piece + 8, 2 * piece + 1);
    UNROLLED for (int h = 0; h < 2; ++h)
      pairs[h] = {low.matrices[0][h], low.matrices[1][h], high.matrices[0][h], high.matrices[1][h]};
  }
};

// For each band in which this warp has a token.
template <typename Visit>
DEVICE void for_each_band(const Params& p, const Accumulators& accum, int member, const ExpertTile& tile, Visit visit) {
  UNROLLED for (int index = 0; index < BANDS; ++index)
    if (const LaneRows rows{{p, member * BANDS + index}, accum[index]}; rows.band.row < tile.rows) visit(rows);
}
