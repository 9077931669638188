"""Llama 8B's four FP8 GEMMs with adapters, against the engines': `python benchmarks/lora.py`.

It needs the GPU and an engine. Adapters that no table has run with an untuned kernel.
"""

import copy
import statistics

import dispatch
from tuner.measure import FINAL_ROUNDS
from tuner.measure.racer import Racer
from tuner.reports.bench import bench_case
from tuner.reports.bench_results import GUESS
from tuning_tables import Op, Problem
from tuning_tables.families import Adapters
from tuning_tables.keys import ENGINES

WEIGHTS = ((6144, 4096, 3), (4096, 4096, 1), (28672, 4096, 2), (4096, 14336, 1))
ADAPTERS = ((8, 16), (8, 8), (8, 64), (1, 16), (32, 16))
MS = (1, 16, 64, 2048)


def problems(loras: int, rank: int, m: int) -> list[Problem]:
    return [Problem(Op.LORA_FP8_ROW_FAST, m, n, k, Adapters(loras, rank, slices).dims) for n, k, slices in WEIGHTS]


def against_engines(racer: Racer, four: list[Problem]) -> str:
    results = [result for problem in four for result in bench_case(racer, problem)]
    if fault := next((each.fault for each in results if each.fault), None):
        raise SystemExit(fault)
    ours = sum(each.time_us for each in results)
    parts = [f"{ours:.1f} us, {sum(each.choice == GUESS for each in results)} untuned"]
    for engine in (name for name in ENGINES if name in results[0].ratios):
        theirs = sum(each.time_us * each.ratios[engine] for each in results)
        parts.append(f"{engine} {theirs / ours:.3f}, worst {min(each.ratios[engine] for each in results):.2f}")
    return "; ".join(parts)


def without_adapters(racer: Racer, problem: Problem) -> list[float]:
    """Return the µs of the plain GEMM, and of the LoRA call with every adapter id set to -1."""
    case = racer.case(problem)
    plain, walk = copy.copy(case), case.walks["copies"]
    plain.ids = None
    case.ids.fill_(-1)
    for each in (plain, case):
        each.public_call(walk[0])
    graphs = [racer.timer.capture(each.public_call, walk) for each in (plain, case)]
    racer.timer.wait_for_clock()
    return [statistics.median(times) for times in racer.timer.race(graphs, len(walk), FINAL_ROUNDS)]


def main() -> None:
    dispatch.configure(on_miss="heuristic")
    racer = Racer(0)
    for loras, rank in ADAPTERS:
        for m in MS:
            print(f"{loras} of rank {rank}, M = {m}: {against_engines(racer, problems(loras, rank, m))}", flush=True)
    for m in MS:
        times = (without_adapters(racer, problem) for problem in problems(*ADAPTERS[0], m))
        plain, unused = map(sum, zip(*times, strict=True))
        print(f"ids all -1, M = {m}: {unused:.1f} us, {unused / plain:.3f} times the plain GEMM's")


if __name__ == "__main__":
    main()
