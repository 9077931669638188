// An mbarrier in shared memory. A wait names the parity of the phase that it wants finished, so on a new barrier
// a wait for parity 1 passes at once.
#pragma once
#include "ptx.cuh"

struct Barrier {
  u32 address;

  DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  DEVICE void arrive_on(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_to_rank(address, rank)) : "memory");
  }

  // Bytes are announced only with an arrival. On the GPU, `arrive_after_copies` can overtake a bare `expect_tx`.
  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  DEVICE void wait(u32 parity) const {
    asm volatile(
        "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@done bra DONE; bra AGAIN; DONE:}" ::"r"(address),
        "r"(parity)
        : "memory");
  }

  // The producer's wait. Every deadlock stalls it in the end, so with TRAP_WAITS a hang becomes an error.
  DEVICE void wait_or_trap(u32 parity) const {
#if TRAP_WAITS
    for (const i64 start = clock64(); !test(parity);)
      if (clock64() - start > 4'000'000'000) __trap();
#else
    wait(parity);
#endif
  }

  DEVICE bool test(u32 parity) const {
    u32 done;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(address), "r"(parity)
                 : "memory");
    return done;
  }
};

DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
