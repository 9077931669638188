// The first kernel of a layer. Its first blocks sort the pairs by expert and list the tiles; the others prepare the
// tokens.
#include "quantize.cuh"

// A run's tiles are walked tokens first, so a longer one would push its tokens out of L2.
constexpr int RUN_TILES = 16;
constexpr int ROW_ALIGNMENT = 4;  // of each expert's first row, since a bulk copy of scales starts on 16 bytes

extern __shared__ int per_expert[];

// -1 for an id that names no expert of this rank. An id out of range indexes nothing.
DEVICE int expert_of(const MoeParams& l, int pair) {
  const u64 id = WIDE_IDS ? static_cast<const u64*>(l.topk_ids)[pair] : static_cast<const u32*>(l.topk_ids)[pair];
  const u32 expert = id >= u64(l.global_experts) ? ~0u : l.expert_map ? l.expert_map[id] : id;
  return expert < u32(l.experts) ? int(expert) : -1;
}

template <typename Visit>
DEVICE void for_each_pair(const MoeParams& l, int begin, int end, Visit visit) {
  constexpr int IN_FLIGHT = 8;
  const int step = blockDim.x;
  ROLLED for (int first = begin + threadIdx.x; first < end; first += IN_FLIGHT * step) {
    int experts[IN_FLIGHT];
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) experts[i] = expert_of(l, min(first + i * step, end - 1));
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i)
      if (first + i * step < end) visit(first + i * step, experts[i]);
  }
}

// For the whole block: `value` combined over the threads before this one. Zero must combine to no change.
template <typename Combine>
DEVICE u64 exclusive_scan(u64 value, u64* of_warps, Combine combine) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto in_warp = [&](u64 own) {
    UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
      const u64 below = __shfl_up_sync(~0u, own, distance);
      if (lane >= distance) own = combine(own, below);
    }
    return own;
  };
  const u64 inclusive = in_warp(value), below = __shfl_up_sync(~0u, inclusive, 1);
  if (lane == 31) of_warps[warp] = inclusive;
  __syncthreads();
  const u64 warps_below = __shfl_sync(~0u, in_warp(lane < warp ? of_warps[lane] : 0), 31);
  return combine(warps_below, lane ? below : 0);
}

DEVICE u64 add(u64 a, u64 b) { return a + b; }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// The experts that one thread answers for.
struct Share {
  int first, end;

  DEVICE explicit Share(const MoeParams& l) {
    const int each = ceil_div(l.experts, blockDim.x);
    first = min(int(threadIdx.x) * each, l.experts), end = min(first + each, l.experts);
  }
};

// Gives the tile after the expert's last. Long ones are cut into runs of nearly equal length.
DEVICE int list_tiles(const MoeParams& l, int expert, int tile, int row, int rows) {
  const int tiles = ceil_div(rows, l.tile_m), each = tiles ? ceil_div(tiles, ceil_div(tiles, RUN_TILES)) : 1;
  for (int first = 0; first < tiles; first += each) {
    const int end = min(first + each, tiles);
    const Run run{expert, tile + first, row + first * l.tile_m, row + min(end * l.tile_m, rows)};
    ROLLED for (int at = first; at < end; ++at) l.runs()[tile + at] = run;
  }
  return tile + tiles;
}

// One SM is slow to scatter many words, so each sorting block places a range of the pairs. Each counts all of them, and
// so needs nothing from the others.
DEVICE void sort_pairs(const MoeParams& l) {
  __shared__ u64 of_warps[32];
  int* const earlier = per_expert + l.experts;  // an expert's pairs before this block's range
  const int pairs = l.m * l.top_k, each = ceil_div(pairs, l.sorters), begin = blockIdx.x * each;
  const Share share(l);
  for (int expert = share.first; expert < share.end; ++expert) per_expert[expert] = earlier[expert] = 0;
  __syncthreads();
  grid_dependency_wait();
  for_each_pair(l, 0, pairs, [&](int pair, int expert) {
    if (expert >= 0) atomicAdd((pair < begin ? earlier : per_expert) + expert, 1);
  });
  for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < l.gated_counters; at += l.sorters * blockDim.x)
    l.gated_counts()[at] = 0;
  __syncthreads();

  const auto aligned = [](int rows) { return ceil_div(rows, ROW_ALIGNMENT) * ROW_ALIGNMENT; };
  const auto rows_of = [&](int expert) { return earlier[expert] + per_expert[expert]; };
  u64 own = 0;  // tiles in the upper half, and rows in the lower
  for (int expert = share.first; expert < share.end; ++expert)
    own += u64(ceil_div(rows_of(expert), l.tile_m)) << 32 | aligned(rows_of(expert));
  const u64 before = exclusive_scan(own, of_warps, add);
  int tile = before >> 32, row = u32(before);
  for (int expert = share.first; expert < share.end; ++expert) {
    const int rows = rows_of(expert);
    if (!blockIdx.x) tile = list_tiles(l, expert, tile, row, rows);
    per_expert[expert] = row + earlier[expert], row += aligned(rows);
  }
  if (!blockIdx.x && threadIdx.x == blockDim.x - 1) *l.tile_count() = tile, *l.row_count() = row;
  __syncthreads();

  for_each_pair(l, begin, min(begin + each, pairs), [&](int pair, int expert) {
    const int place = expert < 0 ? -1 : atomicAdd(per_expert + expert, 1);
    l.pair_rows()[pair] = place;
    if (place >= 0) l.row_tokens()[place] = u32(pair) / l.top_k;
  });
}

// For a grouped GEMM, `topk_ids` holds the end of each expert's rows. One that falls back leaves its expert none.
DEVICE void list_groups(const MoeParams& l) {
  __shared__ u64 ends_of_warps[32], tiles_of_warps[32];
  const Share share(l);
  grid_dependency_wait();
  int last = 0;
  for (int expert = share.first; expert < share.end; ++expert)
    per_expert[expert] = last = min(max(static_cast<const int*>(l.topk_ids)[expert], last), l.m);
  const int start = exclusive_scan(last, ends_of_warps, [](u64 a, u64 b) { return a > b ? a : b; });
  const auto end = [&](int expert) { return expert < share.first ? start : max(start, per_expert[expert]); };
  int own = 0;
  for (int expert = share.first; expert < share.end; ++expert) own += ceil_div(end(expert) - end(expert - 1), l.tile_m);
  int tile = exclusive_scan(own, tiles_of_warps, add);
  for (int expert = share.first; expert < share.end; ++expert)
    tile = list_tiles(l, expert, tile, end(expert - 1), end(expert) - end(expert - 1));
  if (threadIdx.x == blockDim.x - 1) *l.tile_count() = tile;
}

// The down kernel counts a token's rows down, and the block that stores the last adds them up. None would do that for
// a token with no rows, so its zeros are written here.
DEVICE void count_rows_of_tokens(const MoeParams& l, int thread, int threads) {
  const int lane = thread % 32;
  for (int token = thread / 32; token < l.m; token += threads / 32) {
    const int rows = __popc(__ballot_sync(~0u, lane < l.top_k && expert_of(l, token * l.top_k + lane) >= 0));
    for (int at = lane; at < l.sum_counters; at += 32) l.sum_counts()[i64(token) * l.sum_counters + at] = rows;
    for (int column = 8 * lane; !rows && column < l.k; column += 8 * 32)
      *reinterpret_cast<uint4*>(l.d + token * l.stride_d + column) = uint4{};
  }
}

extern "C" __global__ void __launch_bounds__(1024, 1) ENTRY(const __grid_constant__ MoeParams l) {
  launch_dependents();
  if (blockIdx.x < l.sorters) return GROUPED ? list_groups(l) : sort_pairs(l);
  grid_dependency_wait();
  const int thread = (blockIdx.x - l.sorters) * blockDim.x + threadIdx.x, threads = (gridDim.x - l.sorters) * blockDim.x;
  if constexpr (FP8) {
    const Quantizer quantizer = Quantizer::of_tokens(l);
    quantizer.run(0, l.m, 0, quantizer.groups(), thread, threads);
  }
  // The last warps take the first tokens, since the first warps have quantised.
  if (l.sum_counters) count_rows_of_tokens(l, thread ^ (blockDim.x - 32), threads);
}
