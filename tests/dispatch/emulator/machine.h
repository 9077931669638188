// What `machine.cpp` does for an emulated thread. Addresses of shared memory are 32-bit offsets, as in PTX.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

namespace emulator {
enum Type { e4m3, bf16, f16 };
struct Index { u32 x; };
struct Place { Index thread, block, threads, blocks; };

[[noreturn]] void fail(const char* why);
Place place();
char* shared();
u32 shared_address(const void* pointer);
void read_shared(void* to, u32 from, u32 bytes);
void write_shared(u32 to, const void* from, u32 bytes);
void read_global(void* to, u64 from, u32 bytes);
void pause();

// Waits for the whole warp. Gives lane `source`'s value, and every lane's lowest bit.
u64 exchange(u64 value, u32 source, u32* bits = nullptr);
// Likewise, and gives the values of `count` lanes from `first` on.
void gather(u64 value, u32 first, u32 count, u64* out);
void sync(u32 id, u32 threads);
void launch_dependents();
void wait_for_previous_grid();

void barrier_init(u32 barrier, u32 arrivals);
void barrier_update(u32 barrier, int arrivals, int bytes);
bool barrier_test(u32 barrier, u32 parity, bool wait);

void copy_async(u32 to, u64 from, u32 bytes, u32 read);
void arrive_after_copies(u32 barrier);
void load_bulk(u32 to, u64 from, u32 bytes, u32 barrier);
void store_bulk(u64 to, u32 from, u32 bytes);
void check_prefetch(u64 from, u32 bytes);
void load_box(u32 to, u64 map, int column, int row, int plane, u32 barrier);
void store_box(u64 map, int column, int row, u32 from);
void wait_for_copies();

void wgmma(int n, Type type, float* sums, u64 p, u64 q, bool accumulate);
void wgmma(int n, Type type, float* sums, const u32* p, u64 q, bool accumulate);
void wgmma_commit();
void wgmma_wait(int pending);

u32 multiply_add_pairs(Type type, u32 a, u32 b, u32 c);
float widen(Type type, u32 bits);
u32 narrow(Type type, float value);
}  // namespace emulator
