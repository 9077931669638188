"""Host time of one eager call, against torch's own: `python benchmarks/host_time.py`. It needs a tuned GPU."""

import statistics
import time
from collections.abc import Callable
from itertools import cycle

import torch
from torch.nn import functional

import dispatch

CALLS, ROUNDS, M, K = 200, 41, 16, 4096
SIZES = {"hit": 4096, "miss": 4112}


def race(contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Time the host's share of each call. The launch queue never fills, so the GPU's own speed plays no part."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, call in contenders.items():
            kept = [None] * 3  # so that the output's address changes, as it does in a model
            torch.cuda.synchronize()
            start = time.perf_counter()
            for step in range(CALLS):
                kept[step % 3] = call()
            times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


def contenders(op: str, n: int) -> dict[str, Callable[[], object]]:
    dtype = torch.bfloat16 if op == "bf16" else torch.float8_e4m3fn
    pairs = [[torch.randn(rows, K, device="cuda").to(dtype) for rows in (M, n)] for _ in range(3)]
    if op == "bf16":
        operands = cycle(pairs)
        return {"ours": lambda: dispatch.linear(*next(operands)), "torch": lambda: functional.linear(*next(operands))}
    scales = [torch.ones(shape, device="cuda") for shape in (((M, 1), (1, n)) if op == "fp8_row" else ((), ()))]
    operands = cycle([[a, weight.t(), *scales] for a, weight in pairs])
    return {
        "ours": lambda: dispatch.scaled_mm(*next(operands), out_dtype=torch.bfloat16),
        "torch": lambda: torch._scaled_mm(*next(operands), out_dtype=torch.bfloat16),
    }


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    for op in ("bf16", "fp8_tensor", "fp8_row"):
        for status, n in SIZES.items():
            if (found := dispatch.lookup(M, n, K, op)).status != status:
                raise SystemExit(f"expected a {status}: {found.reason}")
            ours, theirs = race(contenders(op, n)).values()
            print(
                f"{op:10} {status:4} {ours:5.1f} µs, torch {theirs:5.1f} µs: "
                f"{ours / theirs:.2f} times, {ours - theirs:+.1f} µs"
            )


if __name__ == "__main__":
    main()
