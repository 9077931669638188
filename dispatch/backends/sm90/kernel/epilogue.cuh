// The epilogue, which turns accumulators into D. Only it knows D's type and width. An epilogue has these members:
//   IDEMPOTENT                    Storing an output twice does no harm.
//   load_factors(p, tile, lane)   One warp loads its scales and bias into shared memory while the main loop runs.
//   Epilogue{p, map_d, warpgroup, member}
//   store_tile(accum, tile)        Stores one warpgroup's finished share of the tile.
//   AnyBand(p, band)              Its store_fragment(accum, fragment, tile) stores a fragment after split-K.
//   drain()                       Waits for pending stores before the block exits.
#pragma once
#include "factors.cuh"
#if GATED_TILE
#include "activations.cuh"
#endif

constexpr int BOXES_IN_BAND = STORE_BUFFERS ? OUT_Q / 64 : 0;
constexpr int BOXES = OUT_BANDS * BOXES_IN_BAND;
constexpr int BOX_BYTES = 64 * 64 * 2;
static_assert(STORE_BUFFERS <= BOXES, "each staging buffer holds one of the tile's boxes");

// Four 8 x 8 matrices of 16-bit output, as [Q half][P half].
struct Rounded {
  u32 matrices[2][2];
};

// Among four neighbouring lanes, word i of lane j becomes word j of lane i. The whole warp must call it.
DEVICE uint4 transposed_in_quad(uint4 words) {
  const auto trade = [](u32& first, u32& second, int distance) {
    const bool upper = threadIdx.x & distance;
    const u32 got = __shfl_xor_sync(~0u, upper ? first : second, distance);
    first = upper ? got : first, second = upper ? second : got;
  };
  trade(words.x, words.y, 1), trade(words.z, words.w, 1), trade(words.x, words.z, 2), trade(words.y, words.w, 2);
  return words;
}

// Converts and stores one band, which is 64 P rows of the tile, to a 16-bit D.
template <Apply APPLY>
struct Band : Factors<APPLY> {
  using Factors<APPLY>::Factors;
  using Factors<APPLY>::p;
  using Factors<APPLY>::row;

#if GATED_TILE
  // Returns activation(gate) * up for two neighbouring columns in half `j` of a fragment, in the thread's P row `h`.
  DEVICE float2 gated(const float* accum, int fragment, int j, int h) const {
    const auto finished = [&](int j) {
      float2 scale{}, bias{};
      this->load_q(fragment, j, scale, bias);
      const float* pair = accum + 4 * j + 2 * h;
      return float2{this->apply(pair[0], h, scale.x, bias.x), this->apply(pair[1], h, scale.y, bias.y)};
    };
    const float2 gate = finished(j), up = finished(j + OUT_Q / 8);
    return {activated<GATE_ACTIVATION>(gate.x) * up.x, activated<GATE_ACTIVATION>(gate.y) * up.y};
  }
#endif

  DEVICE Rounded round(const float* accum, int fragment) const {
    Rounded out{};
    UNROLLED for (int j = 0; j < fragment_size(fragment) / 4; ++j) {
#if GATED_TILE
      const float2 first = gated(accum, fragment, j, 0), second = gated(accum, fragment, j, 1);
      out.matrices[j][0] = pack<HALF_OUT>(first.x, first.y), out.matrices[j][1] = pack<HALF_OUT>(second.x, second.y);
#else
      float2 scale{}, bias{};
      this->load_q(fragment, j, scale, bias);
      UNROLLED for (int h = 0; h < 2; ++h) {
        const float* pair = accum + 4 * j + 2 * h;
        out.matrices[j][h] =
            pack<HALF_OUT>(this->apply(pair[0], h, scale.x, bias.x), this->apply(pair[1], h, scale.y, bias.y));
      }
#endif
    }
    return out;
  }

#if MARLIN
  // A thread's rows are those of marlin_rows.cuh. Transposed, a matrix gives it two neighbouring features of a token.
  DEVICE int feature(int h) const { return marlin_row(row + 8 * h + threadIdx.x % 4 * 2); }

  template <typename Tile>
  DEVICE void store_fragment(const float* accum, int fragment, const Tile& tile) const {
    const Rounded out = round(accum, fragment);
    UNROLLED for (int i = 0; i < fragment_size(fragment) / 2; ++i) {
      const u32 pair = transposed(out.matrices[i / 2][i % 2]);
      const int m = tile.m + 16 * fragment + i / 2 * 8 + threadIdx.x % 32 / 4, n = tile.n + feature(i % 2);
      if (m < min(tile.m_end(p), tile.m + p.tile_m) && n < p.n)
        *reinterpret_cast<u32*>(static_cast<u16*>(p.d) + m * p.stride_d + n) = pair;
    }
  }

  // The swizzle gives each lane a bank of its own.
  DEVICE void stage(u32 box, const Rounded& out, int fragment) const {
    UNROLLED for (int i = 0; i < 4; ++i) {
      const int line = 16 * fragment % 64 + i / 2 * 8 + threadIdx.x % 32 / 4;
      const u32 pair = transposed(out.matrices[i / 2][i % 2]);
      store_shared(box + 128 * line + (feature(i % 2) % 64 * 2 ^ line % 8 * 16), __uint_as_float(pair));
    }
  }
#else
  // Stores straight to global memory. Neighbouring lanes trade halves, so that four lanes write a 32-byte sector.
  template <typename Tile>
  DEVICE void store_fragment(const float* accum, int fragment, const Tile& tile) const {
    const Rounded out = round(accum, fragment);
    const int lane = threadIdx.x % 32, odd = lane & 1;
    const int m = tile.m + (SWAPPED ? 16 * fragment : row) + lane / 4;
    const int n = tile.n + (SWAPPED ? row : 16 * fragment) + 8 * odd + 2 * (lane & 2);
    UNROLLED for (int half = 0; half < (SWAPPED ? fragment_size(fragment) / 4 : 2); ++half) {
      const u32 left = SWAPPED ? transposed(out.matrices[half][0]) : out.matrices[0][half];
      const u32 right = SWAPPED ? transposed(out.matrices[half][1]) : out.matrices[1][half];
      const u32 traded = __shfl_xor_sync(~0u, odd ? left : right, 1);
      if (m + 8 * half < min(tile.m_end(p), tile.m + p.tile_m) && n < min(p.n, tile.n + p.tile_n))
        *reinterpret_cast<uint2*>(static_cast<u16*>(p.d) + (m + 8 * half) * p.stride_d + n) =
            odd ? uint2{traded, right} : uint2{left, traded};
    }
  }

  // Stores to a swizzled staging buffer of 64 tokens by 64 features.
  // Lanes 8 * i to 8 * i + 7 address the rows of matrix i.
  DEVICE void stage(u32 box, const Rounded& out, int fragment) const {
    const int lane = threadIdx.x % 32, in_p = row % 64 + (lane & 8), in_q = 16 * fragment % 64 + lane / 16 * 8;
    const int line = (SWAPPED ? in_q : in_p) + lane % 8, piece = (SWAPPED ? in_p : in_q) / 8;
    stmatrix<SWAPPED>(box + 128 * line + 16 * (piece ^ lane % 8), out.matrices[0][0], out.matrices[0][1],
                      out.matrices[1][0], out.matrices[1][1]);
  }
#endif
};

// Applies the scales and bias, and rounds to 16 bits. Whole 64 x 64 boxes go through staging buffers to TMA, which
// stores them during the next tile.
struct LinearEpilogue {
  static constexpr bool IDEMPOTENT = true;
  using AnyBand = Band<Apply::ALL>;

  const Params& p;
  const TensorMap& map_d;
  int warpgroup, member;

  template <typename Tile>
  DEVICE static void load_factors(const Params& p, const Tile& tile, int lane) { load_scales_and_bias(p, tile, lane); }

  template <typename Tile>
  DEVICE void store_tile(const Accumulators& accum, const Tile& tile) const {
    if (p.bias)
      store<Apply::ALL>(accum, tile);
    else if (SCALED_AT_END && !p.has_one_scale())
      store<Apply::VECTOR_SCALES>(accum, tile);
    else
      store<Apply::ONE_SCALE>(accum, tile);
  }

  template <Apply APPLY, typename Tile>
  DEVICE void store(const Accumulators& accum, const Tile& tile) const {
    if constexpr (BOXES > 0) {
      UNROLLED for (int first = 0; first < BOXES; first += STORE_BUFFERS) store_boxes<APPLY>(accum, tile, first);
    }
    UNROLLED for (int index = 0; index < OUT_BANDS; ++index) {
      const Band<APPLY> band(p, member * OUT_BANDS + index);
      UNROLLED for (int fragment = 4 * BOXES_IN_BAND; fragment < FRAGMENTS; ++fragment)
        band.store_fragment(accum[index] + 8 * fragment, fragment, tile);
    }
  }

  // Fills every staging buffer, and starts all their TMA stores after one fence.
  template <Apply APPLY, typename Tile>
  DEVICE void store_boxes(const Accumulators& accum, const Tile& tile, int first) const {
    constexpr int ACROSS = BOXES_IN_BAND ? BOXES_IN_BAND : 1;
    const u32 buffers = Shared{p}.staging() + warpgroup * STORE_BUFFERS * BOX_BYTES;
    drain();
    named_sync(2 + warpgroup, 128);
    UNROLLED for (int box = first; box < min(BOXES, first + STORE_BUFFERS); ++box) {
      const Band<APPLY> band(p, member * OUT_BANDS + box / ACROSS);
      Rounded out[4];
      UNROLLED for (int i = 0; i < 4; ++i)
        out[i] = band.round(accum[box / ACROSS] + 32 * (box % ACROSS) + 8 * i, box % ACROSS * 4 + i);
      UNROLLED for (int i = 0; i < 4; ++i) band.stage(buffers + (box - first) * BOX_BYTES, out[i], i);
    }
    fence_proxy_async();
    named_sync(2 + warpgroup, 128);
    if (leads()) {
      UNROLLED for (int box = first; box < min(BOXES, first + STORE_BUFFERS); ++box) {
        const int in_p = 64 * (member * OUT_BANDS + box / ACROSS), in_q = 64 * (box % ACROSS);
        tma_store(map_d, tile.n + (SWAPPED ? in_p : in_q), tile.m + (SWAPPED ? in_q : in_p),
                  buffers + (box - first) * BOX_BYTES);
      }
    }
  }

  DEVICE static bool leads() { return __shfl_sync(~0u, threadIdx.x % 128 / 32, 0) == 0 && elect_one(); }

  // The block's shared memory must last until TMA has read it.
  DEVICE void drain() const {
    if (BOXES && leads()) tma_store_wait<0>();
  }
};
