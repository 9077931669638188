// The epilogue of a gated tile that is one group of block scales wide, and so can quantise its own output to e4m3.
#pragma once
#include "epilogue.cuh"

static_assert(GATED_TILE && OUT_Q == 128 && !STORE_BUFFERS, "four lanes hold all of a token's group");

struct QuantizingEpilogue : LinearEpilogue {
  template <typename Tile>
  DEVICE void store_tile(const Accumulators& accum, const Tile& tile) const {
    UNROLLED for (int index = 0; index < BANDS; ++index)
      if (p.bias)
        store_band(Band<Apply::ALL>(p, member * BANDS + index), accum[index], tile);
      else
        store_band(Band<Apply::ONE_SCALE>(p, member * BANDS + index), accum[index], tile);
  }

  template <typename Band, typename Tile>
  DEVICE void store_band(const Band& band, const float* accum, const Tile& tile) const {
    const int lane = threadIdx.x % 32;
    UNROLLED for (int h = 0; h < 2; ++h) {
      Vector8 held[4];  // two neighbouring values of every 8 columns
      float amax = 0;
      UNROLLED for (int j = 0; j < 16; ++j) {
        const float2 pair = band.gated(accum + j / 2 * 8, j / 2, j % 2, h);
        held[j / 4].values[j % 4 * 2] = pair.x, held[j / 4].values[j % 4 * 2 + 1] = pair.y;
        amax = fmaxf(amax, fmaxf(fabsf(pair.x), fabsf(pair.y)));
      }
      const float scale = scale_for(amax_across(4, amax), p.power_of_two);
      const i64 m = tile.m + band.row + 8 * h + lane / 4;
      const bool stores = m < min(tile.m_end(p), tile.m + p.tile_m);
      if (stores && lane % 4 == 0) p.scale_d[tile.n / OUT_Q * p.scale_d_step + m] = scale;
      UNROLLED for (int half = 0; half < 2; ++half) {
        const uint2 left = held[2 * half].as_e4m3(scale), right = held[2 * half + 1].as_e4m3(scale);
        // Each lane gets 16 columns: the first 8 in the words' low halves.
        const uint4 own = transposed_in_quad({left.x, left.y, right.x, right.y});
        const u32 words[4] = {own.x, own.y, own.z, own.w};
        const auto lows = [&](int i) { return words[i] & 0xffff | words[i + 1] << 16; };
        const auto highs = [&](int i) { return words[i] >> 16 | words[i + 1] & 0xffff0000; };
        if (stores)
          *reinterpret_cast<uint4*>(static_cast<u8*>(p.d) + m * p.stride_d + tile.n + 64 * half + lane % 4 * 16) = {
              lows(0), lows(2), highs(0), highs(2)};
      }
    }
  }
};
