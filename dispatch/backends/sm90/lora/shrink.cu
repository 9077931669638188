// shrunk[token, slice * RANK + r] = scale[id] * x[token] . A[slice][id, r], where id is the token's adapter.
//
// A block multiplies a group of tokens by 8 * ROW_GROUPS rows of A, and its warps split K.
// Beside the GEMM a load takes long, so where SMs are to spare the blocks of a cluster split K further.
#include "barrier.cuh"
#include "groups.cuh"
#include "own_fields.cuh"  // generated from the list in `params.py`

static_assert(GROUP == 16, "a group is the P rows of one mma");
constexpr int STEPS = ROW_GROUPS > 2 ? 2 : 4;  // of 32 elements of K, whose loads are in flight together

struct Workspace {
  float partials[WARPS][ROW_GROUPS][32][4];
  u64 totals_full;
  Grouping group;
};
static_assert(MAX_SPLITS <= WARPS, "the splits' totals take the place of the warps'");
static_assert(sizeof(Workspace) <= SHARED_BYTES, "the launch asks for too little shared memory");

extern __shared__ __align__(16) char shared_memory[];

// The split-K reduction, by one warp of each block. The first block adds the others' totals in a fixed order.
DEVICE void gather_splits(float* total, Workspace& shared, int split, int splits) {
  const int lane = threadIdx.x % 32;
  const auto place = [&](int sender) { return u32(__cvta_generic_to_shared(shared.partials[sender][0][lane])); };
  const Barrier full{u32(__cvta_generic_to_shared(&shared.totals_full))};
  if (split + lane == 0) full.init(1), full.arrive_expecting((splits - 1) * sizeof shared.partials[0][0]);
  fence_barrier_init();
  cluster_arrive(), cluster_wait();  // the first block has read its partial sums, so their room is free
  if (split) return st_async4(map_to_rank(place(split), 0), total, map_to_rank(full.address, 0));
  full.wait(0);
  ROLLED for (int sender = 1; sender < splits; ++sender) {
    const float4 part = load_shared4(place(sender));
    total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
  }
}

// With few tokens a block must leave most of an SM's registers to the GEMM's.
extern "C" __global__ void __launch_bounds__(WINDOW, ROW_GROUPS == 1 ? 3 : 2)
    ENTRY(const __grid_constant__ ShrinkParams p) {
  // In this order: the GEMM reads its operands with no wait of its own.
  grid_dependency_wait();
  launch_dependents();
  Workspace& shared = *reinterpret_cast<Workspace*>(shared_memory);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int splits = ROW_GROUPS == 1 ? p.splits : 1, split = blockIdx.x % splits, block = blockIdx.x / splits;
  const int first_row = block % p.row_blocks * 8 * ROW_GROUPS, group = block / p.row_blocks;
  const u32 adapter = find_group(p, shared.group, group / p.groups, group % p.groups);
  if (adapter == NO_ADAPTER) return;

  // In a packed slot the slices are the adapter's own rank apart. Rows past that rank are read, but ignored.
  const int rank = p.lora_ranks ? min(u32(p.lora_ranks[adapter]), u32(RANK)) : RANK;
  const auto row_of_a = [&](int row) {
    if (!p.lora_ranks) return p.lora_a[row / RANK] + (i64(adapter) * RANK + row % RANK) * p.k;
    return p.lora_a[0] + (i64(adapter) * p.slices * RANK + row / RANK * rank + row % RANK) * p.k;
  };
  if (threadIdx.x < 8 * ROW_GROUPS && shared.group.first_place == 0 && split == 0)
    prefetch_to_l2(row_of_a(first_row + threadIdx.x), 2 * p.k, EVICT_NORMAL);
  float scale = p.lora_scales ? p.lora_scales[adapter] : 1;
  if constexpr (HALF_OUT) {
    const float late = fmaxf(1, fabsf(scale));
    if (!threadIdx.x) late_scale(p, adapter) = late;
    scale /= late;
  }
  const int tokens[2] = {shared.group.tokens[lane / 4], shared.group.tokens[lane / 4 + 8]};
  const u16* rows[ROW_GROUPS];
  UNROLLED for (int j = 0; j < ROW_GROUPS; ++j) rows[j] = row_of_a(first_row + 8 * j + lane / 4);

  float accum[ROW_GROUPS][4] = {};
  ROLLED for (int first = (split * WARPS + warp) * 32 * STEPS; first < p.k; first += splits * WARPS * 32 * STEPS) {
    uint4 x[STEPS][2], a[STEPS][ROW_GROUPS];
    UNROLLED for (int step = 0; step < STEPS; ++step) {
      const int k = first + 32 * step + lane % 4 * 8;
      UNROLLED for (int j = 0; j < ROW_GROUPS; ++j) a[step][j] = load_vector8_if(k < p.k, rows[j] + k);
      UNROLLED for (int h = 0; h < 2; ++h)
        x[step][h] = load_vector8_if(k < p.k && tokens[h] >= 0, p.x + tokens[h] * p.stride_x + k);
    }
    UNROLLED for (int step = 0; step < STEPS; ++step)
      UNROLLED for (int j = 0; j < ROW_GROUPS; ++j) mma_over_32(accum[j], x[step][0], x[step][1], a[step][j]);
  }

  UNROLLED for (int j = 0; j < ROW_GROUPS; ++j)
    UNROLLED for (int i = 0; i < 4; ++i) shared.partials[warp][j][lane][i] = accum[j][i];
  __syncthreads();
  static_assert(ROW_GROUPS <= WARPS, "a warp adds up each group of rows");
  if (warp >= ROW_GROUPS) return;
  float total[4] = {};
  UNROLLED for (int from = 0; from < WARPS; ++from)
    UNROLLED for (int i = 0; i < 4; ++i) total[i] += shared.partials[from][warp][lane][i];
  if (splits > 1) gather_splits(total, shared, split, splits);
  if (split) return;
  const int row = first_row + 8 * warp + lane % 4 * 2;
  UNROLLED for (int i = 0; i < 4; ++i) total[i] = row % RANK + i % 2 < rank ? scale * total[i] : 0;
  UNROLLED for (int h = 0; h < 2; ++h)
    if (tokens[h] >= 0)
      *reinterpret_cast<u32*>(p.shrunk + i64(tokens[h]) * p.slices * RANK + row) =
          pack<HALF_OUT>(total[2 * h], total[2 * h + 1]);
}
