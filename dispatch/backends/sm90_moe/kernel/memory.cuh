// The loads and copies that the experts' kernels need beyond ptx.cuh.
#pragma once
#include "ptx.cuh"

// Past L1, which may be older than what another block or a kernel still in flight has written.
DEVICE int load_from_l2(const int* address) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

DEVICE uint4 load4_from_l2(const void* address) {
  uint4 value;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address)
               : "memory");
  return value;
}

DEVICE int load_shared_int(u32 address) { return __float_as_int(load_shared(address)); }
DEVICE void store_shared_int(u32 address, int value) { store_shared(address, __int_as_float(value)); }

// Writes 16 bytes: the first `bytes` from `from`, and zeros for the rest.
DEVICE void cp_async_16(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

DEVICE void prefetch_box(const TensorMap& map, int column, int row, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;" ::"l"(&map), "r"(column),
               "r"(row), "l"(policy));
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// `tma_store_wait` waits for these too.
DEVICE void store_in_bulk(void* to, u32 from, u32 bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}
