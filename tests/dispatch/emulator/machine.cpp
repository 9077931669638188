// Runs queued launches with a fiber for each thread. Warps take turns at random and at unequal speeds, asynchronous
// copies land at random times, and a dependent grid starts as soon as it may. Every access is checked for its bounds.
#include "machine.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <utility>
#include <vector>

namespace emulator {
namespace {
constexpr u32 SHARED_BASE = 1024, STACK_BYTES = 1 << 17;
constexpr char RUBBISH = 0x7f;  // NaN or huge in every float format, and far out of range as an index
using Entry = void (*)(void**, u32*);
using Action = std::function<void()>;
struct alignas(64) Argument { char bytes[1024]; };
struct Map { u64 address, columns, rows, planes, row_bytes, plane_bytes, element_bytes, box_columns, box_rows, box_planes, swizzled; };
struct Barrier { int arrivals, pending, bytes; u32 phase; };
struct Meeting { u32 arrived, round; };

struct Grid {
  Entry entry;
  u32 blocks, threads, shared_bytes;
  bool dependent;
  Argument arguments[12];
  void* list[12];
  Grid* previous;
  u32 unfinished, untriggered;  // of threads and copies, and of blocks
};

struct Block {
  Grid* grid;
  std::vector<char> shared;
  std::map<u32, Barrier> barriers;
  Meeting meetings[16];
  u32 running;
  bool triggered;
};

struct Warp { Meeting meeting; u64 values[2][32]; u32 slowness; bool multiplies_early; };

struct Thread {
  Block* block;
  Warp* warp;
  Place place;
  ucontext_t context;
  char* stack;
  std::function<bool()> ready;
  bool done;
  u32 copying;
  std::vector<Action> copies, wgmmas;
  std::deque<std::vector<Action>> wgmma_groups;
};

struct Machine {
  std::deque<Grid> grids;
  std::deque<Block> blocks;
  std::deque<Warp> warps;
  std::deque<Thread> threads;
  std::vector<std::pair<Thread*, Action>> in_flight;
  std::vector<std::pair<u64, u64>> memory;
  std::mt19937 random;
  ucontext_t context;
  const char* failure;
};
std::unique_ptr<Machine> machine = std::make_unique<Machine>();
Thread* self;

void wait(std::function<bool()> ready) {
  self->ready = std::move(ready);
  swapcontext(&self->context, &machine->context);
}

void meet(Meeting& meeting, u32 threads) {
  const u32 round = meeting.round;
  if (++meeting.arrived == threads) meeting = {0, round + 1};
  wait([&meeting, round] { return meeting.round != round; });
}

char* in_shared(u32 at, u32 bytes, u32 alignment) {
  if (at < SHARED_BASE || at - SHARED_BASE + bytes > self->block->shared.size()) fail("outside shared memory");
  if (at % alignment) fail("a misaligned access to shared memory");
  return shared() + (at - SHARED_BASE);
}

bool is_global(u64 at, u64 bytes) {
  return std::ranges::any_of(machine->memory, [&](auto each) { return each.first <= at && at + bytes <= each.second; });
}

char* in_global(u64 at, u64 bytes, u32 alignment) {
  if (!is_global(at, bytes)) fail("outside the GPU's memory");
  if (at % alignment) fail("a misaligned access to global memory");
  return reinterpret_cast<char*>(at);
}

void check_pointer(u64 at, u64 bytes, u32 alignment) {
  const auto within = [&](const void* start, u64 size) { return at - u64(start) < size && at - u64(start) + bytes <= size; };
  if (!self || within(self->stack, STACK_BYTES) || within(self->block->grid, sizeof(Grid))) return;
  Dl_info library;
  if (!within(shared(), self->block->shared.size()) && (is_global(at, bytes) || !dladdr((void*)at, &library)))
    in_global(at, bytes, alignment);
}

void later(Action action) {
  ++self->copying, ++self->block->grid->unfinished;
  machine->in_flight.emplace_back(self, std::move(action));
}

u32 swizzled(u32 at) { return at ^ (at >> 3 & 0x70); }

void for_each_in_box(const Map& map, int column, int row, int plane, u32 at, auto visit) {
  const u64 width = map.box_columns * map.element_bytes;
  if (map.swizzled && (width != 128 || at % 1024)) fail("a box is not whole atoms of the 128-byte swizzle");
  if (column * map.element_bytes % 16) fail("a box does not start on a multiple of 16 bytes");
  for (u64 line = 0; line < map.box_rows * map.box_planes; ++line)
    for (u64 c = 0; c < map.box_columns; ++c) {
      const u64 x = column + c, y = row + line % map.box_rows, z = plane + line / map.box_rows;
      const u64 address = map.address + z * map.plane_bytes + y * map.row_bytes + x * map.element_bytes;
      const u32 local = at + width * line + c * map.element_bytes;
      visit(in_shared(map.swizzled ? swizzled(local) : local, map.element_bytes, 1),
            x < map.columns && y < map.rows && z < map.planes ? in_global(address, map.element_bytes, 1) : nullptr);
    }
}

void start(Grid& grid) {
  for (u32 index = 0; index < grid.blocks; ++index) {
    Block& block = machine->blocks.emplace_back(&grid, std::vector<char>(grid.shared_bytes, RUBBISH));
    block.running = grid.threads;
    for (u32 at = 0; at < grid.threads; ++at) {
      if (at % 32 == 0) machine->warps.push_back({{}, {}, machine->random() % 4 ? 1u : 12u, machine->random() % 2 == 0});
      Thread& thread = machine->threads.emplace_back(&block, &machine->warps.back());
      thread.place = {{at}, {index}, {grid.threads}, {grid.blocks}};
      thread.stack = (char*)mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack, 0, STACK_BYTES}, thread.context.uc_link = &machine->context;
      makecontext(&thread.context, [] {
        Grid& own = *self->block->grid;
        own.entry(own.list, nullptr);
        self->done = true, --own.unfinished;
        if (!--self->block->running) launch_dependents(), std::ranges::fill(self->block->shared, RUBBISH);
      }, 0);
    }
  }
}

// On a fiber, so that it can fail as a thread does.
void land_one_copy() {
  static char stack[STACK_BYTES];
  static ucontext_t context;
  std::swap(machine->in_flight[machine->random() % machine->in_flight.size()], machine->in_flight.back());
  getcontext(&context);
  context.uc_stack = {stack, 0, sizeof stack}, context.uc_link = &machine->context;
  makecontext(&context, [] {
    self = machine->in_flight.back().first;
    machine->in_flight.back().second();
    --self->copying, --self->block->grid->unfinished, machine->in_flight.pop_back();
  }, 0);
  swapcontext(&machine->context, &context);
}

void run() {
  for (size_t started = 0; !machine->failure;) {
    bool moved = false, passed_over = false;
    if (started < machine->grids.size()) {
      Grid& next = machine->grids[started];
      if (!next.previous || !(next.dependent ? next.previous->untriggered : next.previous->unfinished))
        start(next), ++started, moved = true;
    }
    for (size_t first = 0; first < machine->threads.size() && !machine->failure; first += 32) {
      const bool rests = machine->random() % machine->threads[first].warp->slowness;
      for (u32 lane = 0, turn = machine->random(); lane < 32 && !machine->failure; ++lane) {
        self = &machine->threads[first + (lane + turn) % 32];
        if (self->done || (self->ready && !self->ready())) continue;
        if ((passed_over |= rests, rests)) break;
        swapcontext(&machine->context, &self->context), moved = true;
      }
    }
    const bool idle = !moved && !passed_over;
    if (idle && machine->in_flight.empty()) break;
    for (u32 left = idle + machine->random() % (1 + machine->in_flight.size()) / 8; left && !machine->failure; --left)
      land_one_copy();
  }
  for (Grid& grid : machine->grids)
    if (grid.unfinished && !machine->failure) machine->failure = "a deadlock";
}
}  // namespace

void fail(const char* why) {
  machine->failure = why;
  setcontext(&machine->context);
  __builtin_unreachable();
}

Place place() { return self->place; }
char* shared() { return self->block->shared.data(); }
u32 shared_address(const void* pointer) { return (const char*)pointer - shared() + SHARED_BASE; }
void read_shared(void* to, u32 from, u32 bytes) { memcpy(to, in_shared(from, bytes, bytes), bytes); }
void write_shared(u32 to, const void* from, u32 bytes) { memcpy(in_shared(to, bytes, bytes), from, bytes); }
void read_global(void* to, u64 from, u32 bytes) { memcpy(to, in_global(from, bytes, bytes), bytes); }
void pause() { wait({}); }
void sync(u32 id, u32 threads) { meet(self->block->meetings[id], threads); }
void launch_dependents() { self->block->grid->untriggered -= !std::exchange(self->block->triggered, true); }

void wait_for_previous_grid() {
  wait([previous = self->block->grid->previous] { return !previous || !previous->unfinished; });
}

u64 exchange(u64 value, u32 source, u32* bits) {
  u64* values = self->warp->values[self->warp->meeting.round % 2];
  values[self->place.thread.x % 32] = value;
  meet(self->warp->meeting, 32);
  for (u32 lane = 0; bits && lane < 32; ++lane) *bits = (lane ? *bits : 0) | (values[lane] & 1) << lane;
  return values[source];
}

void gather(u64 value, u32 first, u32 count, u64* out) {
  const u64* values = self->warp->values[self->warp->meeting.round % 2];
  exchange(value, 0);
  std::copy_n(values + first, count, out);
}

void barrier_init(u32 at, u32 arrivals) { in_shared(at, 8, 8), self->block->barriers[at] = {int(arrivals), int(arrivals)}; }

static Barrier& barrier(u32 at) {
  if (!self->block->barriers.contains(at)) fail("a barrier was not set up");
  return self->block->barriers[at];
}

void barrier_update(u32 at, int arrivals, int bytes) {
  Barrier& state = barrier(at);
  state.bytes += bytes;
  if ((state.pending -= arrivals) < 0) fail("too many arrivals on a barrier");
  if (!state.pending && !state.bytes) state.pending = state.arrivals, state.phase ^= 1;
}

bool barrier_test(u32 at, u32 parity, bool waits) {
  const auto passed = [&state = barrier(at), parity] { return state.phase != parity; };
  if (waits) wait(passed);
  return passed();
}

// A copy's target is spoilt at once, since the GPU may write it at any time from then on.
void copy_async(u32 to, u64 from, u32 bytes, u32 read) {
  char *target = in_shared(to, bytes, bytes), *source = in_global(from, read, bytes);
  memset(target, RUBBISH, bytes);
  self->copies.push_back([=] { memset(target, 0, bytes), memcpy(target, source, read); });
}

void arrive_after_copies(u32 at) {
  later([at, copies = std::exchange(self->copies, {})] {
    for (const Action& copy : copies) copy();
    barrier_update(at, 1, 0);
  });
}

void load_bulk(u32 to, u64 from, u32 bytes, u32 at) {
  if (bytes % 16) fail("a bulk copy is not a multiple of 16 bytes");
  char *target = in_shared(to, bytes, 16), *source = in_global(from, bytes, 16);
  memset(target, RUBBISH, bytes);
  later([=] { memcpy(target, source, bytes), barrier_update(at, 0, -bytes); });
}

void store_bulk(u64 to, u32 from, u32 bytes) {
  if (bytes % 16) fail("a bulk copy is not a multiple of 16 bytes");
  later([=] { memcpy(in_global(to, bytes, 16), in_shared(from, bytes, 16), bytes); });
}

void check_prefetch(u64 from, u32 bytes) {
  if (bytes % 16) fail("a bulk prefetch is not a multiple of 16 bytes");
  in_global(from, bytes, 16);
}

void load_box(u32 to, u64 address, int column, int row, int plane, u32 at) {
  const Map map = *reinterpret_cast<Map*>(address);
  const int bytes = map.box_columns * map.box_rows * map.box_planes * map.element_bytes;
  memset(in_shared(to, bytes, 128), RUBBISH, bytes);
  later([=] {
    for_each_in_box(map, column, row, plane, to, [&](char* local, char* global) {
      global ? memcpy(local, global, map.element_bytes) : memset(local, 0, map.element_bytes);
    });
    barrier_update(at, 0, -bytes);
  });
}

void store_box(u64 address, int column, int row, u32 from) {
  later([=, map = *reinterpret_cast<Map*>(address)] {
    for_each_in_box(map, column, row, 0, from, [&](char* local, char* global) {
      if (global) memcpy(global, local, map.element_bytes);
    });
  });
}

void wait_for_copies() { wait([thread = self] { return !thread->copying; }); }

using Rows = float[2][32];  // the two rows of wgmma's P operand that a thread's accumulators need

static void load_row(Type type, u64 descriptor, u32 row, float* values) {
  if (descriptor >> 14 != u64(0x40000040) << 18) fail("a descriptor is not of the 128-byte swizzle");
  const u32 size = type == e4m3 ? 1 : 2;
  for (u32 half = 0; half < 2; ++half) {
    const auto* bytes = (unsigned char*)in_shared(swizzled(descriptor % 16384 * 16 + 128 * row + 16 * half), 16, 16);
    for (u32 at = 0; at < 16; at += size) *values++ = widen(type, size == 1 ? bytes[at] : *(u16*)(bytes + at));
  }
}

// Some warps read their operands when they issue a wgmma, and the others only when they wait for it.
static void issue_wgmma(int n, Type type, float* sums, auto load_p, u64 q, bool accumulate) {
  const u32 thread = self->place.thread.x;
  const Action multiply = [=] {
    Rows left;
    float right[32];
    load_p(left);
    for (int column = 0; column < n / 4; ++column) {
      load_row(type, q, column / 2 * 8 + thread % 4 * 2 + column % 2, right);
      for (u32 h = 0; h < 2; ++h) {
        float dot = 0, &sum = sums[column / 2 * 4 + 2 * h + column % 2];
        for (u32 k = 0; k < (type == e4m3 ? 32 : 16); ++k) dot += left[h][k] * right[k];
        sum = accumulate ? sum + dot : dot;
      }
    }
  };
  self->warp->multiplies_early ? multiply() : self->wgmmas.push_back(multiply);
}

void wgmma(int n, Type type, float* sums, u64 p, u64 q, bool accumulate) {
  const u32 row = self->place.thread.x % 128 / 32 * 16 + self->place.thread.x % 32 / 4;
  issue_wgmma(n, type, sums, [=](Rows& left) { load_row(type, p, row, left[0]), load_row(type, p, row + 8, left[1]); }, q, accumulate);
}

// Lane 4 * row + t holds elements 2 * t and 2 * t + 1 of a row in p[0], and the two that are 8 further on in p[2].
// p[1] and p[3] are the same for the row 8 below.
void wgmma(int n, Type type, float* sums, const u32* p, u64 q, bool accumulate) {
  const std::array issued{p[0], p[1], p[2], p[3]};
  u64 quad[2][4];
  for (u32 h = 0; h < 2; ++h) gather(u64(p[2 + h]) << 32 | p[h], self->place.thread.x % 32 / 4 * 4, 4, quad[h]);
  const auto load_p = [=](Rows& left) {
    if (!std::equal(issued.begin(), issued.end(), p)) fail("a running wgmma's registers were overwritten");
    for (u32 h = 0; h < 2; ++h)
      for (u32 k = 0; k < 16; ++k) left[h][k] = widen(type, u16(quad[h][k % 8 / 2] >> (k / 8 * 32 + k % 2 * 16)));
  };
  issue_wgmma(n, type, sums, load_p, q, accumulate);
}

void wgmma_commit() { self->wgmma_groups.push_back(std::exchange(self->wgmmas, {})); }

void wgmma_wait(int pending) {
  for (auto& groups = self->wgmma_groups; int(groups.size()) > pending; groups.pop_front())
    for (const Action& multiply : groups.front()) multiply();
}

float widen(Type type, u32 bits) {
  static const auto table = [] {
    std::vector<float> values(256, NAN);
    for (int code = 0; code < 127; ++code)
      values[128 + code] = -(values[code] = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10));
    return values;
  }();
  if (type == e4m3) return table[bits];
  return type == bf16 ? std::bit_cast<float>(bits << 16) : float(std::bit_cast<_Float16>(u16(bits)));
}

u32 narrow(Type type, float value) {
  const u32 bits = std::bit_cast<u32>(value);
  if (std::isnan(value)) return type == e4m3 ? 0x7f : 0x7fff;
  if (type == f16) return std::bit_cast<u16>(_Float16(value));
  if (type == bf16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const float size = std::min(std::fabs(value), 448.f);
  const int exponent = std::ilogb(std::max(size, 1.f / 64));
  return bits >> 31 << 7 | (8 * (exponent + 6) + int(std::nearbyint(std::ldexp(size, 3 - exponent))));
}

// Each half is rounded once: first to odd in fp32, which cannot change the rounding to 16 bits that follows.
u32 multiply_add_pairs(Type type, u32 a, u32 b, u32 c) {
  u32 pair = 0;
  for (u32 shift : {0, 16}) {
    const double exact = double(widen(type, u16(a >> shift))) * widen(type, u16(b >> shift)) + widen(type, u16(c >> shift));
    u32 bits = std::bit_cast<u32>(float(exact));
    if (float(exact) != exact && !std::isnan(exact)) bits = bits - (std::fabs(float(exact)) > std::fabs(exact)) | 1;
    pair |= narrow(type, std::bit_cast<float>(bits)) << shift;
  }
  return pair;
}

// ---- For `GPU.py`, and for the compiler, which calls the last of these at each access through a pointer.

extern "C" {
void add_memory(u64 address, u64 bytes) { machine->memory.emplace_back(address, address + bytes); }

void queue(Entry entry, u32 blocks, u32 threads, u32 shared_bytes, bool dependent, void** list) {
  Grid* previous = machine->grids.empty() ? nullptr : &machine->grids.back();
  Grid& grid = machine->grids.emplace_back(entry, blocks, threads, shared_bytes, dependent);
  grid.previous = previous, grid.unfinished = blocks * threads, grid.untriggered = blocks;
  u32 sizes[13] = {};
  entry(nullptr, sizes);
  for (int at = 0; sizes[at]; ++at) memcpy(grid.list[at] = &grid.arguments[at], list[at], sizes[at]);
}

// Gives why the launches failed, or null.
const char* synchronize(u32 seed) {
  machine->random.seed(seed);
  run();
  for (Thread& thread : machine->threads) munmap(thread.stack, STACK_BYTES);
  self = nullptr;
  return std::exchange(machine, std::make_unique<Machine>())->failure;
}

#define CHECKS(size) \
  void __asan_load##size##_noabort(u64 at) { check_pointer(at, size, size); } \
  void __asan_store##size##_noabort(u64 at) { check_pointer(at, size, size); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __asan_loadN_noabort(u64 at, u64 bytes) { check_pointer(at, bytes, 1); }
void __asan_storeN_noabort(u64 at, u64 bytes) { check_pointer(at, bytes, 1); }
void __asan_handle_no_return() {}
void __ubsan_handle_divrem_overflow() { fail("a division by zero"); }
}
}  // namespace emulator
