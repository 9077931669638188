// CUDA's builtins, and the PTX instructions that our kernels use outside clusters, for host C++.
#pragma once
#include "machine.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define threadIdx emulator::place().thread
#define blockIdx emulator::place().block
#define blockDim emulator::place().threads
#define gridDim emulator::place().blocks
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fabsf __builtin_fabsf
#define erff __builtin_erff
#define __expf __builtin_expf
#define rsqrtf(value) (1 / __builtin_sqrtf(value))
#define __popc __builtin_popcount
#define __cvta_generic_to_shared emulator::shared_address

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };

template <typename A, typename B> constexpr auto min(A a, B b) { return a < b ? a : b; }
template <typename A, typename B> constexpr auto max(A a, B b) { return a < b ? b : a; }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __fdividef(float a, float b) { return a / b; }
inline u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
inline int atomicAdd(int* at, int value) { return emulator::pause(), (*at += value) - value; }
inline int atomicSub(int* at, int value) { return atomicAdd(at, -value); }
inline void __threadfence() {}
inline void __syncthreads() { emulator::sync(0, blockDim.x); }
inline void __syncwarp() { emulator::exchange(0, 0); }
inline u32 __ballot_sync(u32, bool own) { u32 bits; return emulator::exchange(own, 0, &bits), bits; }
inline bool __any_sync(u32 mask, bool own) { return __ballot_sync(mask, own); }
inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  u32 out = 0;
  for (u32 at = 0; at < 4; ++at) out |= ((u64(high) << 32 | low) >> (selectors >> 4 * at & 7) * 8 & 255) << 8 * at;
  return out;
}

template <typename T> T __shfl_sync(u32, T value, u32 source, u32 width = 32) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulator::exchange(bits, threadIdx.x % 32 / width * width + source % width);
  return __builtin_memcpy(&value, &bits, sizeof value), value;
}
template <typename T> T __shfl_xor_sync(u32 mask, T value, u32 by) { return __shfl_sync(mask, value, threadIdx.x ^ by); }
template <typename T> T __shfl_up_sync(u32 mask, T value, u32 by) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 < by ? 0 : by));
}

#define IGNORED(name) inline void name(auto...) {}
#define IN_CLUSTERS(name) inline void name(auto...) { fail("clusters are not emulated"); }

namespace ptx {
using namespace emulator;

template <typename... T> void unpack(const u32* words, T&... out) { ((out = __builtin_bit_cast(T, *words++)), ...); }
template <typename... T> void from_shared(u32 at, T&... out) {
  u32 words[sizeof...(T)];
  read_shared(words, at, sizeof words), unpack(words, out...);
}
template <typename... T> void from_global(u64 at, T&... out) {
  u32 words[sizeof...(T)];
  read_global(words, at, sizeof words), unpack(words, out...);
}

inline void mov_u32(u32& out, u32 value) { out = value; }
inline void mov_b32(u16& low, u16& high, u32 pair) { low = pair, high = pair >> 16; }
inline void mov_b32(u32& pair, u16 low, u16 high) { pair = u32(high) << 16 | low; }
inline void lop3_b32(u32& out, u32 a, u32 b, u32 c, u32 table) {
  out = 0;
  for (u32 at = 0; at < 8; ++at) out |= table >> at & 1 ? (at & 4 ? a : ~a) & (at & 2 ? b : ~b) & (at & 1 ? c : ~c) : 0;
}
inline void selp_u32(u32& out, u32 a, u32 b, bool first) { out = first ? a : b; }
inline void setp_ne_b32(bool& out, u32 a, u32 b) { out = a != b; }
inline void elect_sync(bool& out, u32) { __syncwarp(), out = threadIdx.x % 32 == 0; }
inline void bar_sync(u32 id, u32 threads) { sync(id, threads); }
inline void griddepcontrol_wait() { wait_for_previous_grid(); }
inline void griddepcontrol_launch_dependents() { launch_dependents(); }
inline void mapa_shared_cluster_u32(u32& out, u32 at, u32 rank) { out = rank ? 0 : at; }
IGNORED(setmaxnreg_inc_sync_aligned_u32) IGNORED(setmaxnreg_dec_sync_aligned_u32)
IGNORED(fence_proxy_async_shared_cta) IGNORED(cp_async_bulk_commit_group) IGNORED(wgmma_fence_sync_aligned)
IGNORED(barrier_cluster_arrive_relaxed) IGNORED(barrier_cluster_wait) IGNORED(fence_mbarrier_init_release_cluster)
IN_CLUSTERS(st_async_shared_cluster_mbarrier_complete_tx_bytes_v4_f32)
IN_CLUSTERS(cp_async_bulk_tensor_2d_shared_cluster_global_mbarrier_complete_tx_bytes_multicast_cluster_L2_cache_hint)
IN_CLUSTERS(cp_async_bulk_tensor_3d_shared_cluster_global_mbarrier_complete_tx_bytes_multicast_cluster_L2_cache_hint)

inline void ld_shared_u8(u32& out, u32 at) { out = 0, read_shared(&out, at, 1); }
inline void ld_shared_u16(u32& out, u32 at) { out = 0, read_shared(&out, at, 2); }
inline void ld_shared_u32(u32& out, u32 at) { from_shared(at, out); }
inline void ld_shared_f32(float& out, u32 at) { from_shared(at, out); }
inline void ld_shared_v2_f32(float& a, float& b, u32 at) { from_shared(at, a, b); }
inline void ld_shared_v4_f32(float& a, float& b, float& c, float& d, u32 at) { from_shared(at, a, b, c, d); }
inline void st_shared_f32(u32 at, float value) { write_shared(at, &value, 4); }
inline void st_shared_v4_f32(u32 at, auto... each) { const float all[] = {each...}; write_shared(at, all, 16); }
inline void ld_global_u32(u32& out, u64 at) { from_global(at, out); }
inline void ld_global_cg_s32(int& out, u64 at) { from_global(at, out); }
inline void ld_global_cg_v4_u32(u32& a, u32& b, u32& c, u32& d, u64 at) { from_global(at, a, b, c, d); }
inline void ld_global_v2_u32(u32& a, u32& b, u64 at) { from_global(at, a, b); }
inline void ld_global_v4_u32(u32& a, u32& b, u32& c, u32& d, u64 at) { from_global(at, a, b, c, d); }

inline void redux_sync_min_u32(u32& out, u32 own, u32) {
  u64 all[32];
  gather(own, 0, 32, all);
  out = own;
  for (u32 lane = 0; lane < 32; ++lane) out = min(out, u32(all[lane]));
}

// Lane 4 * row + t holds elements 2 * t and 2 * t + 1 of a row: of K's first half in one register, and of its second
// in another. A's rows 8 to 15 are in a1 and a3.
template <Type TYPE>
void mma_m16n8k16(float& d0, float& d1, float& d2, float& d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, auto... c) {
  const u32 lane = threadIdx.x % 32;
  u64 rows[2][4], columns[2][4];
  gather(u64(a2) << 32 | a0, lane / 4 * 4, 4, rows[0]), gather(u64(a3) << 32 | a1, lane / 4 * 4, 4, rows[1]);
  gather(u64(b1) << 32 | b0, lane % 4 * 8, 8, columns[0]);
  float sums[] = {c...};
  for (u32 at = 0; at < 4; ++at)
    for (u32 k = 0; k < 16; ++k)
      sums[at] += emulator::widen(TYPE, u16(rows[at / 2][k / 4] >> k % 4 * 16)) *
                  emulator::widen(TYPE, u16(columns[at % 2][k / 4] >> k % 4 * 16));
  d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];
}
inline void mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32(auto&&... all) { mma_m16n8k16<bf16>(all...); }
inline void mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32(auto&&... all) { mma_m16n8k16<f16>(all...); }

// A lane holds two neighbouring elements of row lane / 4 of an 8 x 8 matrix.
inline void movmatrix_sync_aligned_m8n8_trans_b16(u32& out, u32 own) {
  const u32 lane = threadIdx.x % 32, source = lane % 4 * 8 + lane / 8, shift = lane / 4 % 2 * 16;
  const u32 low = exchange(own, source) >> shift & 0xffff;
  out = low | (exchange(own, source + 4) >> shift) << 16;
}
inline void ldmatrix_sync_aligned_m8n8_x1_trans_shared_b16(u32& out, u32 at) {
  const u32 lane = threadIdx.x % 32, row = exchange(at, lane / 4);
  if (row % 16) fail("ldmatrix needs rows on multiples of 16 bytes");
  from_shared(row + lane % 4 * 4, out), movmatrix_sync_aligned_m8n8_trans_b16(out, out);
}
inline void stmatrix_sync_aligned_m8n8_x4_shared_b16(u32 at, auto... each) {
  if (at % 16) fail("stmatrix needs rows on multiples of 16 bytes");
  const u32 lane = threadIdx.x % 32, matrices[] = {each...};
  for (u32 i = 0; i < 4; ++i) write_shared(exchange(at, 8 * i + lane / 4) + lane % 4 * 4, matrices + i, 4);
}
inline void stmatrix_sync_aligned_m8n8_x4_trans_shared_b16(u32 at, auto... each) {
  (movmatrix_sync_aligned_m8n8_trans_b16(each, each), ...);
  stmatrix_sync_aligned_m8n8_x4_shared_b16(at, each...);
}

inline void mbarrier_init_shared_cta_b64(u32 at, u32 arrivals) { barrier_init(at, arrivals); }
inline void mbarrier_arrive_shared_cta_b64(u32 at) { barrier_update(at, 1, 0); }
inline void mbarrier_arrive_shared_cluster_b64(u32 at) { barrier_update(at, 1, 0); }
inline void mbarrier_arrive_expect_tx_shared_cta_b64(u32 at, u32 bytes) { barrier_update(at, 1, bytes); }
inline void mbarrier_try_wait_parity_shared_cta_b64(bool& out, u32 at, u32 parity) { out = barrier_test(at, parity, true); }
inline void mbarrier_test_wait_parity_shared_cta_b64(bool& out, u32 at, u32 parity) { out = barrier_test(at, parity, false); }

inline void cp_async_ca_shared_global(u32 to, u64 from, u32 bytes) { copy_async(to, from, bytes, bytes); }
inline void cp_async_cg_shared_global(u32 to, u64 from, u32 bytes, u32 read) { copy_async(to, from, bytes, read); }
inline void cp_async_mbarrier_arrive_noinc_shared_cta_b64(u32 at) { arrive_after_copies(at); }
inline void cp_async_bulk_prefetch_L2_global_L2_cache_hint(u64 at, u32 bytes, u64) { check_prefetch(at, bytes); }
inline void cp_async_wait_all() { wait_for_copies(); }
inline void cp_async_bulk_wait_group_read(int) { wait_for_copies(); }
inline void cp_async_bulk_shared_cluster_global_mbarrier_complete_tx_bytes(auto... all) { load_bulk(all...); }
inline void cp_async_bulk_global_shared_cta_bulk_group(auto... all) { store_bulk(all...); }
inline void cp_async_bulk_tensor_2d_global_shared_cta_bulk_group(auto... all) { store_box(all...); }
inline void cp_async_bulk_tensor_2d_shared_cluster_global_mbarrier_complete_tx_bytes_L2_cache_hint(
    u32 to, u64 map, int column, int row, u32 barrier, u64) { load_box(to, map, column, row, 0, barrier); }
inline void cp_async_bulk_tensor_3d_shared_cluster_global_mbarrier_complete_tx_bytes_L2_cache_hint(
    u32 to, u64 map, int column, int row, int plane, u32 barrier, u64) { load_box(to, map, column, row, plane, barrier); }

inline void wgmma_commit_group_sync_aligned() { wgmma_commit(); }
inline void wgmma_wait_group_sync_aligned(int pending) { wgmma_wait(pending), __syncwarp(); }

inline void fma_rn_f16x2(u32& out, u32 a, u32 b, u32 c) { out = multiply_add_pairs(f16, a, b, c); }
inline void fma_rn_bf16x2(u32& out, u32 a, u32 b, u32 c) { out = multiply_add_pairs(bf16, a, b, c); }
inline void mul_rn_f16x2(u32& out, u32 a, u32 b) { fma_rn_f16x2(out, a, b, 0x80008000); }
inline void mul_rn_bf16x2(u32& out, u32 a, u32 b) { fma_rn_bf16x2(out, a, b, 0x80008000); }
inline void cvt_rn_f16x2_e4m3x2(u32& out, u16 pair) {
  out = narrow(f16, emulator::widen(e4m3, pair >> 8)) << 16 | narrow(f16, emulator::widen(e4m3, pair & 255));
}
inline void rcp_approx_ftz_f32(float& out, float value) { out = 1 / (fabsf(value) < 0x1p-126f ? value * 0 : value); }
inline void cvt_f32_f16(float& out, u16 bits) { out = emulator::widen(f16, bits); }
inline void cvt_rn_f16x2_f32(u32& out, float high, float low) { out = narrow(f16, high) << 16 | narrow(f16, low); }
inline void cvt_rn_bf16x2_f32(u32& out, float high, float low) { out = narrow(bf16, high) << 16 | narrow(bf16, low); }
inline void cvt_rn_satfinite_e4m3x2_f32(u16& out, float high, float low) { out = narrow(e4m3, high) << 8 | narrow(e4m3, low); }
}  // namespace ptx

// Gives a kernel its arguments, as a launch lists them; with no list, it tells their sizes.
template <typename... Arguments>
__attribute__((no_sanitize_address)) void enter(void (*kernel)(Arguments...), void** list, u32* sizes) {
  if (!list) return void(((*sizes++ = sizeof(Arguments)), ...));
  [&]<int... AT>() { kernel(*static_cast<Arguments*>(list[AT])...); }.template operator()<__integer_pack(sizeof...(Arguments))...>();
}
