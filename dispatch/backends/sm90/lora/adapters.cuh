// What the LoRA kernels share: reading adapters and their ids, and a warp-level mma.
#pragma once
#include "ptx.cuh"

constexpr u32 NO_ADAPTER = ~0u;
constexpr u64 EVICT_NORMAL = 0x1000000000000000;

// An id out of range, -1 among them, is no adapter.
DEVICE u32 adapter_of(const void* ids, bool wide, int token, int slots) {
  const i64 id = wide ? static_cast<const i64*>(ids)[token] : static_cast<const int*>(ids)[token];
  return u64(id) < u64(slots) ? u32(id) : NO_ADAPTER;
}

// The address of the row of an adapter's B that gives column `n` of D.
template <typename AnyParams>
DEVICE const u16* row_of_b(const AnyParams& p, int slice, u32 adapter, int n) {
  return p.lora_b[slice] + (i64(adapter) * p.slot_rows[slice] + n - p.slice_starts[slice]) * RANK;
}

// An adapter's scale could take the shrunk tokens past fp16's range. So in fp16 the shrink kernel applies a scale only
// as far as it is below 1, and leaves the rest for the expanded result: here, after the shrunk tokens, by adapter.
template <typename AnyParams>
DEVICE volatile float& late_scale(const AnyParams& p, u32 adapter) {
  return reinterpret_cast<float*>(const_cast<u16*>(p.shrunk) + i64(p.m) * p.slices * RANK)[adapter];
}

// Adds 16 P rows times 8 Q rows, over 16 of K, to accumulators in wgmma's layout. A lane gives four elements of row
// lane / 4 of each group of 8 rows. Which four does not matter, as long as it is the same for all three operands.
DEVICE void mma(float* accum, uint2 p_low, uint2 p_high, uint2 q) {
#if HALF_OUT
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
      : "r"(p_low.x), "r"(p_high.x), "r"(p_low.y), "r"(p_high.y), "r"(q.x), "r"(q.y));
#else
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
      : "r"(p_low.x), "r"(p_high.x), "r"(p_low.y), "r"(p_high.y), "r"(q.x), "r"(q.y));
#endif
}

DEVICE void mma_over_32(float* accum, uint4 p_low, uint4 p_high, uint4 q) {
  mma(accum, {p_low.x, p_low.y}, {p_high.x, p_high.y}, {q.x, q.y});
  mma(accum, {p_low.z, p_low.w}, {p_high.z, p_high.w}, {q.z, q.w});
}

// These give zeros, and read nothing, unless `wanted`. They have no branch, so that many can be in flight together.
DEVICE uint2 load_vector4_if(bool wanted, const u16* from) {
  uint2 out{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2];}"
               : "+r"(out.x), "+r"(out.y)
               : "l"(from), "r"(u32(wanted))
               : "memory");
  return out;
}

DEVICE uint4 load_vector8_if(bool wanted, const u16* from) {
  uint4 out{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(out.x), "+r"(out.y), "+r"(out.z), "+r"(out.w)
               : "l"(from), "r"(u32(wanted))
               : "memory");
  return out;
}
