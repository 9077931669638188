// From sums to D: scales, bias, rounding and the two ways of storing.
// A fragment is one warp's 16 x 16 piece of a band; the last one is half as wide if TILE_Q is not a multiple of 16.
#pragma once
#include "schedule.cuh"
#include "shared.cuh"

constexpr int FRAGMENTS = (TILE_Q + 15) / 16;
constexpr int BOXES_IN_BAND = STORE_BUFFERS ? TILE_Q / 64 : 0;
constexpr int BOXES = BANDS * BOXES_IN_BAND;
constexpr int BOX_BYTES = 64 * 64 * 2;

DEVICE constexpr int fragment_sums(int fragment) { return 16 * fragment + 8 < TILE_Q ? 8 : 4; }

// Four 8 x 8 matrices of rounded output, as [Q half][P half].
struct Rounded {
  u32 matrices[2][2];
};

// What a call needs done to its sums. Reading a factor for each column is much of an epilogue's time, so calls
// that need fewer have a way of their own.
enum class Finish { ONE_SCALE, VECTOR_SCALES, WITH_BIAS };

// The factors that go with one thread's two P rows of a band.
template <Finish FINISH>
struct Band {
  static constexpr bool BIASED = FINISH == Finish::WITH_BIAS, VECTORS = SCALED_AT_END && FINISH != Finish::ONE_SCALE;

  const Params& p;
  int row;  // the first P row of this warp, within the tile
  float scales[2], biases[2];

  DEVICE Band(const Params& p, int index) : p(p), row(64 * index + threadIdx.x % 128 / 32 * 16) {
    const Shared shared{p};
    UNROLLED for (int h = 0; h < 2; ++h) {
      const int offset = 4 * (row + 8 * h + threadIdx.x % 32 / 4);
      if constexpr (VECTORS)
        scales[h] = load_shared((SWAPPED ? shared.weight_scales() : shared.token_scales()) + offset);
      if constexpr (SCALED_AT_END && !VECTORS) scales[h] = h ? scales[0] : load_shared(shared.weight_scales());
      if constexpr (BIASED && SWAPPED) biases[h] = load_shared(shared.biases() + offset);
    }
  }

  // Swapped or not, the operations and their order are the same, and so are the bits.
  DEVICE float finish(float sum, int h, float q_scale, float q_bias) const {
    const float bias = !BIASED ? -0.f : SWAPPED ? biases[h] : q_bias;
    if constexpr (!SCALED_AT_END) return BIASED ? sum + bias : sum;
    if constexpr (!VECTORS) return sum * scales[h];
    return fmaf(sum * (SWAPPED ? q_scale : scales[h]), SWAPPED ? scales[h] : q_scale, bias);
  }

  DEVICE Rounded round(const float* sums, int fragment) const {
    const Shared shared{p};
    Rounded out{};
    UNROLLED for (int j = 0; j < fragment_sums(fragment) / 4; ++j) {
      const int offset = 4 * (16 * fragment + 8 * j + threadIdx.x % 4 * 2);
      float2 scale{}, bias{};
      if constexpr (VECTORS) scale = load_shared2((SWAPPED ? shared.token_scales() : shared.weight_scales()) + offset);
      if constexpr (BIASED && !SWAPPED) bias = load_shared2(shared.biases() + offset);
      UNROLLED for (int h = 0; h < 2; ++h) {
        const float* pair = sums + 4 * j + 2 * h;
        out.matrices[j][h] = pack<HALF_OUT>(finish(pair[0], h, scale.x, bias.x), finish(pair[1], h, scale.y, bias.y));
      }
    }
    return out;
  }

  // Neighbouring lanes trade halves, so that four lanes write one whole 32-byte sector of a row.
  DEVICE void store(const Tiles& tile, const Rounded& out, int fragment) const {
    const int lane = threadIdx.x % 32, odd = lane & 1;
    const int m = tile.m + (SWAPPED ? 16 * fragment : row) + lane / 4;
    const int n = tile.n + (SWAPPED ? row : 16 * fragment) + 8 * odd + 2 * (lane & 2);
    UNROLLED for (int half = 0; half < (SWAPPED ? fragment_sums(fragment) / 4 : 2); ++half) {
      const u32 left = SWAPPED ? transposed(out.matrices[half][0]) : out.matrices[0][half];
      const u32 right = SWAPPED ? transposed(out.matrices[half][1]) : out.matrices[1][half];
      const u32 traded = __shfl_xor_sync(~0u, odd ? left : right, 1);
      if (m + 8 * half < min(p.m, tile.m + p.tile_m) && n < min(p.n, tile.n + p.tile_n))
        *reinterpret_cast<uint2*>(p.d + (m + 8 * half) * p.stride_d + n) =
            odd ? uint2{traded, right} : uint2{left, traded};
    }
  }

  // Into a swizzled box of 64 tokens by 64 features. Lanes 8 * i to 8 * i + 7 address the rows of matrix i.
  DEVICE void stage(u32 box, const Rounded& out, int fragment) const {
    const int lane = threadIdx.x % 32, in_p = row % 64 + (lane & 8), in_q = 16 * fragment % 64 + lane / 16 * 8;
    const int line = (SWAPPED ? in_q : in_p) + lane % 8, piece = (SWAPPED ? in_p : in_q) / 8;
    store_matrices<SWAPPED>(box + 128 * line + 16 * (piece ^ lane % 8), out.matrices[0][0], out.matrices[0][1],
                            out.matrices[1][0], out.matrices[1][1]);
  }
};

// Whole 64 x 64 boxes go through shared memory to the copy engine, which drains them during the next tile.
struct Epilogue {
  const Params& p;
  const TensorMap& map_d;
  int warpgroup, member;

  DEVICE void run(const Sums& sums, const Tiles& tile) const {
    if (p.bias)
      store<Finish::WITH_BIAS>(sums, tile);
    else if (SCALED_AT_END && !p.has_one_scale())
      store<Finish::VECTOR_SCALES>(sums, tile);
    else
      store<Finish::ONE_SCALE>(sums, tile);
  }

  template <Finish FINISH>
  DEVICE void store(const Sums& sums, const Tiles& tile) const {
    if constexpr (BOXES > 0) {
      UNROLLED for (int first = 0; first < BOXES; first += STORE_BUFFERS) store_boxes<FINISH>(sums, tile, first);
    }
    UNROLLED for (int index = 0; index < BANDS; ++index) {
      const Band<FINISH> band(p, member * BANDS + index);
      UNROLLED for (int fragment = 4 * BOXES_IN_BAND; fragment < FRAGMENTS; ++fragment)
        band.store(tile, band.round(sums[index] + 8 * fragment, fragment), fragment);
    }
  }

  // Fills every buffer, and hands them all over behind one fence.
  template <Finish FINISH>
  DEVICE void store_boxes(const Sums& sums, const Tiles& tile, int first) const {
    constexpr int ACROSS = BOXES_IN_BAND ? BOXES_IN_BAND : 1;
    const u32 buffers = Shared{p}.outbox() + warpgroup * STORE_BUFFERS * BOX_BYTES;
    drain();
    named_sync(2 + warpgroup, 128);
    UNROLLED for (int box = first; box < min(BOXES, first + STORE_BUFFERS); ++box) {
      const Band<FINISH> band(p, member * BANDS + box / ACROSS);
      Rounded out[4];
      UNROLLED for (int i = 0; i < 4; ++i)
        out[i] = band.round(sums[box / ACROSS] + 32 * (box % ACROSS) + 8 * i, box % ACROSS * 4 + i);
      UNROLLED for (int i = 0; i < 4; ++i) band.stage(buffers + (box - first) * BOX_BYTES, out[i], i);
    }
    publish_to_copy_engine();
    named_sync(2 + warpgroup, 128);
    if (leads()) {
      UNROLLED for (int box = first; box < min(BOXES, first + STORE_BUFFERS); ++box) {
        const int in_p = 64 * (member * BANDS + box / ACROSS), in_q = 64 * (box % ACROSS);
        store_box(map_d, tile.n + (SWAPPED ? in_p : in_q), tile.m + (SWAPPED ? in_q : in_p),
                  buffers + (box - first) * BOX_BYTES);
      }
    }
  }

  DEVICE static bool leads() { return __shfl_sync(~0u, threadIdx.x % 128 / 32, 0) == 0 && elect_one(); }

  // The block's shared memory must last until the copy engine has read it.
  DEVICE void drain() const {
    if (BOXES && leads()) wait_until_stores_have_read<0>();
  }
};
