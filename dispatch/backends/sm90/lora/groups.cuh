// The tokens are cut into windows, and those of a window that share an adapter into groups. A block has a thread for
// each token of a window, and finds its own group, so nothing is sorted beforehand.
#pragma once
#include "adapters.cuh"

constexpr int WARPS = WINDOW / 32;

struct Grouping {
  u32 ids[WINDOW];
  int tokens[GROUP], leaders[WARPS];
  u32 adapter, first_place;
};

// Lists the tokens of a window's group, with -1 past its end, and gives their adapter. Groups go by their first tokens.
template <typename AnyParams>
DEVICE u32 find_group(const AnyParams& p, Grouping& shared, int window, int group) {
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32, token = window * WINDOW + thread;
  const u32 id = token < p.m ? adapter_of(p.ids, p.wide_ids, token, p.slots) : NO_ADAPTER;
  shared.ids[thread] = id;
  if (thread < GROUP) shared.tokens[thread] = -1;
  if (thread == 0) shared.adapter = NO_ADAPTER;
  __syncthreads();
  u32 place = 0;  // among the tokens of its adapter
  if (id != NO_ADAPTER)
    for (int before = 0; before < thread; ++before) place += shared.ids[before] == id;
  const bool leads = id != NO_ADAPTER && place % GROUP == 0;
  const u32 leaders = __ballot_sync(~0u, leads);
  if (lane == 0) shared.leaders[warp] = __popc(leaders);
  __syncthreads();
  int own_group = __popc(leaders & ((1u << lane) - 1));
  for (int before = 0; before < warp; ++before) own_group += shared.leaders[before];
  if (leads && own_group == group) shared.adapter = id, shared.first_place = place;
  __syncthreads();
  const u32 adapter = shared.adapter;
  if (id != NO_ADAPTER && id == adapter && place - shared.first_place < GROUP) shared.tokens[place % GROUP] = token;
  __syncthreads();
  return adapter;
}
