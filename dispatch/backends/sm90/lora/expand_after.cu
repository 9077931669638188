// D[token, n] += shrunk[token, slice] . B[slice][id, n], after a plain GEMM. A block takes COLUMNS of a group's rows.
//
// The GEMM's epilogue reads every adapter's B for each few tokens. Here a whole group shares one read.
#include "groups.cuh"
#include "own_fields.cuh"  // generated from the list in `params.py`

constexpr int TILES = GROUP / 16;
constexpr int STEPS = (RANK + 31) / 32;  // of 32 elements of the rank

struct Workspace {
  uint4 shrunk[GROUP][4 * (STEPS | 1)];  // an odd number of steps keeps neighbouring rows in other banks
  Grouping group;
};
static_assert(sizeof(Workspace) <= SHARED_BYTES, "the launch asks for too little shared memory");

extern __shared__ __align__(16) char shared_memory[];

// One warp adds the adapter to 32 columns from `first`. B's rows go to four mmas in an order that leaves each lane
// eight neighbouring columns.
DEVICE void add_columns(const ExpandParams& p, const Workspace& shared, int slice, u32 adapter, int first, int end) {
  const int lane = threadIdx.x % 32, n = first + lane % 4 * 8;
  const volatile int* tokens = shared.group.tokens;  // read again at each use, or their addresses would spill
  const auto token = [&](int tile, int h) { return tokens[16 * tile + 8 * h + lane / 4]; };
  uint4 b[4][STEPS], d[TILES][2];
  UNROLLED for (int tile = 0; tile < TILES; ++tile)
    UNROLLED for (int h = 0; h < 2; ++h) {
      const int row = token(tile, h);
      d[tile][h] = load_vector8_if(row >= 0 && n < end, p.d + row * p.stride_d + n);
    }
  UNROLLED for (int j = 0; j < 4; ++j)
    UNROLLED for (int step = 0; step < STEPS; ++step) {
      const int row = first + lane / 8 * 8 + 2 * j + lane / 4 % 2, r = 32 * step + lane % 4 * 8;
      b[j][step] = load_vector8_if(row < end && r < RANK, row_of_b(p, slice, adapter, row) + r);
    }
  UNROLLED for (int tile = 0; tile < TILES; ++tile) {
    if (shared.group.tokens[16 * tile] < 0) break;
    float accum[4][4] = {};
    UNROLLED for (int step = 0; step < STEPS; ++step) {
      const uint4 low = shared.shrunk[16 * tile + lane / 4][4 * step + lane % 4];
      const uint4 high = shared.shrunk[16 * tile + lane / 4 + 8][4 * step + lane % 4];
      UNROLLED for (int j = 0; j < 4; ++j) mma_over_32(accum[j], low, high, b[j][step]);
    }
    if constexpr (HALF_OUT) {
      const float late = late_scale(p, adapter);
      UNROLLED for (int at = 0; at < 16; ++at) accum[at / 4][at % 4] *= late;
    }
    UNROLLED for (int h = 0; h < 2; ++h) {
      const auto added = [&](u32 pair, int j) {
        return pack<HALF_OUT>(widen<HALF_OUT>(pair) + accum[j][2 * h],
                              widen<HALF_OUT>(pair >> 16) + accum[j][2 * h + 1]);
      };
      const uint4 old = d[tile][h];
      if (const int row = token(tile, h); row >= 0 && n < end)
        *reinterpret_cast<uint4*>(p.d + row * p.stride_d + n) =
            uint4{added(old.x, 0), added(old.y, 1), added(old.z, 2), added(old.w, 3)};
    }
  }
}

// Neighbouring blocks have the same columns, so their B stays in L2.
extern "C" __global__ void __launch_bounds__(WINDOW, RANK > 64 ? 1 : 2)
    ENTRY(const __grid_constant__ ExpandParams p) {
  grid_dependency_wait();
  Workspace& shared = *reinterpret_cast<Workspace*>(shared_memory);
  const int group = blockIdx.x % p.all_groups;
  const u32 adapter = find_group(p, shared.group, group / p.groups, group % p.groups);
  if (adapter == NO_ADAPTER) return;

  int slice = 0, begin = blockIdx.x / p.all_groups * COLUMNS;  // each slice starts a block of its own
  ROLLED for (; begin >= p.slice_starts[slice + 1] - p.slice_starts[slice]; ++slice)
    begin -= (p.slice_starts[slice + 1] - p.slice_starts[slice] + COLUMNS - 1) / COLUMNS * COLUMNS;
  begin += p.slice_starts[slice];
  const int end = min(begin + COLUMNS, p.slice_starts[slice + 1]);

  UNROLLED for (int i = 0; i < GROUP * 4 * STEPS; i += WINDOW) {
    const int row = (i + threadIdx.x) / (4 * STEPS), piece = (i + threadIdx.x) % (4 * STEPS);
    const i64 token = shared.group.tokens[row];
    const u16* from = p.shrunk + (token * p.slices + slice) * RANK + 8 * piece;
    shared.shrunk[row][piece] = load_vector8_if(token >= 0 && 8 * piece < RANK, from);
  }
  static_assert(GROUP * 4 % WINDOW == 0, "every thread loads as many pieces");
  __syncthreads();
  ROLLED for (int first = begin + threadIdx.x / 32 * 32; first < end; first += 32 * WARPS)
    add_columns(p, shared, slice, adapter, first, end);
}
