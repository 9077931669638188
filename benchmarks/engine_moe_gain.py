"""A table's rows for an engine's MoE kernel, against the config that the engine picks by itself.

`python benchmarks/engine_moe_gain.py TABLE` needs the GPU and the engine. It races the batch sizes that the engines'
own files have, and random ones between them.
"""

import random
import statistics
import sys

from dispatch.cuda import driver
from tuner.measure import FINAL_ROUNDS
from tuner.measure.racer import Racer
from tuner.reports.bench_results import off_edge_ms
from tuning_tables import Index, Problem, find_table
from tuning_tables.keys import engine_of

KEYS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
BETWEEN = 10


def main(name: str) -> None:
    device = driver.gpu(0).slug
    entry, racer = find_table(name, device), Racer(0)
    index = Index([entry], device)
    for weight in dict.fromkeys(row.key for row in entry.table.rows if engine_of(row.dims)):
        gains = {}
        for m in sorted({*KEYS, *off_edge_ms(BETWEEN, KEYS[-1], random.Random())}):
            if not (row := index.decide(weight, m).row):
                raise SystemExit(f"{weight} has no row for M = {m}")
            (outcome,) = racer.race(Problem.of(weight, m), [row.config], FINAL_ROUNDS)
            gains[m] = outcome.speedup
            print(f"  M = {m}: {outcome.speedup:.3f} {outcome.message}", flush=True)
        for label, is_key in (("the usual sizes", True), ("sizes between", False)):
            some = [gain for m, gain in gains.items() if (m in KEYS) == is_key]
            print(f"{weight}, {label}: {statistics.geometric_mean(some):.3f}, {min(some):.3f} to {max(some):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
