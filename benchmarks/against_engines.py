"""Summarises the shipped H100 rows' times against the engines, with no GPU: `python benchmarks/against_engines.py`."""

import statistics

from tuner.measure.cases import tuning_of
from tuning_tables import Index, Op, find_table
from tuning_tables.buckets import DECODE_UP_TO
from tuning_tables.keys import ENGINES
from tuning_tables.rivals import speedup_over

WEIGHTS = {
    ("llama_8b_fp8", Op.FP8_ROW_FAST): [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    ("qwen3_32b_fp8", Op.FP8_BLOCK): [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)],
}


def main() -> None:
    for (name, op), weights in WEIGHTS.items():
        index = Index([find_table(name, "h100")], "h100")
        for phase in ("decode", "prefill"):
            ms = [m for m in tuning_of(op).bench_ms if (m <= DECODE_UP_TO) == (phase == "decode")]
            rows = [index.lookup(m, n, k, op).row for n, k in weights for m in ms]
            ratios = {engine: [speedup_over(row, engine) for row in rows] for engine in ENGINES}
            for rival, each in (ratios | {"torch": [row.speedup for row in rows]}).items():
                mean = statistics.geometric_mean(each)
                print(f"{name} {op} {phase}, against {rival}: {mean:.3f}, worst {min(each):.2f}")


if __name__ == "__main__":
    main()
