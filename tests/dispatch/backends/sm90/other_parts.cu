// The GEMM's main loop between a scheduler and an epilogue that are not the GEMM's.
#include "factors.cuh"

// It reads how many tokens there are from the GPU: from the word before the weight's scales.
struct Scheduler {
  static constexpr bool READS_DEVICE_MEMORY = true, OVERLAPS_AT_EDGES = false;

  struct {
    int m, n, tokens;

    DEVICE int m_end(const Params&) const { return tokens; }
  } tile;
  int slot = cluster_index();

  DEVICE explicit Scheduler(const Params& p) { tile.tokens = load_global(reinterpret_cast<const u32*>(p.scale_w) - 1); }

  DEVICE bool next(const Params& p, const ClusterCoord&) {
    const int across = (p.n + p.tile_n - 1) / p.tile_n;
    tile.m = slot / across * p.tile_m, tile.n = slot % across * p.tile_n;
    slot += p.clusters;
    return tile.m < tile.tokens;
  }
};

// It adds the sum of each two neighbouring columns onto an fp32 D of half the width.
struct Epilogue {
  static constexpr bool IDEMPOTENT = false;
  static_assert(!SWAPPED);

  struct AnyBand : Factors<Apply::ALL> {
    using Factors::Factors;

    template <typename Tile>
    DEVICE void store_fragment(const float* accum, int fragment, const Tile& tile) const {
      UNROLLED for (int j = 0; j < fragment_size(fragment) / 4; ++j) {
        float2 scale{}, bias{};
        load_q(fragment, j, scale, bias);
        UNROLLED for (int h = 0; h < 2; ++h) {
          const int m = tile.m + row + 8 * h + threadIdx.x % 32 / 4;
          const int n = tile.n + 16 * fragment + 8 * j + threadIdx.x % 4 * 2;
          const float* pair = accum + 4 * j + 2 * h;
          if (m < tile.m_end(p) && n < p.n)
            static_cast<float*>(p.d)[m * (p.n / 2) + n / 2] +=
                apply(pair[0], h, scale.x, bias.x) + apply(pair[1], h, scale.y, bias.y);
        }
      }
    }
  };

  const Params& p;
  const TensorMap& map_d;
  int warpgroup, member;

  template <typename Tile>
  DEVICE static void load_factors(const Params& p, const Tile& tile, int lane) {
    load_scales_and_bias(p, tile, lane);
  }

  template <typename Tile>
  DEVICE void store_tile(const Accumulators& accum, const Tile& tile) const {
    UNROLLED for (int index = 0; index < BANDS; ++index) {
      const AnyBand band(p, member * BANDS + index);
      UNROLLED for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
        band.store_fragment(accum[index] + 8 * fragment, fragment, tile);
    }
  }

  DEVICE void drain() const {}
};

#include "kernel.cuh"
