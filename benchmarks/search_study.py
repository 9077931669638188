"""Compares the tuner's search with a random search of as many trials, and with one of 20 times as many.

python benchmarks/search_study.py              # on the GPU
python benchmarks/search_study.py --recorded   # on the shipped recording of those long searches
"""

import statistics
import sys
from contextlib import closing
from pathlib import Path

import optuna

from tuner import DEFAULT_TRIALS
from tuner.measure import FINAL_ROUNDS, Measurer, Outcome
from tuner.measure.replay import ReplayMeasurer
from tuner.measure.trials import Trial, read_trials, write_trials
from tuner.search.sampler import ModelSampler, PoolSampler
from tuner.search.scope import Scope
from tuner.search.studies import now
from tuner.search.trial_run import run_trials
from tuner.sweep.hardware import open_hardware
from tuning_tables import Config, Op, Problem

RECORDING = Path(__file__).with_name("search_study.parquet")
FINALISTS = 4
PROBLEMS = [
    Problem(Op.FP8_ROW, 1, 5120, 8192),
    Problem(Op.FP8_ROW, 64, 5120, 8192),
    Problem(Op.FP8_ROW, 256, 5120, 8192),
    Problem(Op.FP8_ROW, 1024, 5120, 8192),
    Problem(Op.FP8_TENSOR, 16, 2304, 16384),
    Problem(Op.FP8_TENSOR, 128, 2304, 16384),
    Problem(Op.FP8_ROW_FAST, 512, 6144, 4096),
    Problem(Op.FP8_ROW_FAST, 4096, 6144, 4096),
    Problem(Op.BF16, 32, 10240, 4096),
    Problem(Op.BF16, 384, 10240, 4096),
]


def search(measurer: Measurer, problem: Problem, sampler: PoolSampler, trials: int) -> list[Outcome]:
    """Run one search. It gets no seeds from neighbouring problems, which a real sweep would have."""
    return run_trials(optuna.create_study(sampler=sampler), measurer, problem, trials)


def choose(measurer: Measurer, problem: Problem, outcomes: list[Outcome], finalists: int = FINALISTS) -> Config:
    entrants = [outcome.config for outcome in sorted(outcomes, key=lambda each: -each.speedup)[:finalists]]
    return max(measurer.race(problem, entrants, FINAL_ROUNDS), key=lambda each: each.speedup).config


def study(measurer: Measurer, seeds: int) -> list[Trial]:
    pools = {problem: Scope(("sm90",)).pool(measurer, problem, size=20 * DEFAULT_TRIALS) for problem in PROBLEMS}
    for problem, pool in pools.items():
        measurer.expect(problem, [candidate.config for candidate in pool])
    recorded, model_gaps, random_gaps = [], [], []
    for problem, pool in pools.items():
        long = search(measurer, problem, PoolSampler(pool), 20 * DEFAULT_TRIALS)
        recorded += [Trial(problem, number, "search", outcome, now()) for number, outcome in enumerate(long)]
        samplers = [ModelSampler(pool), *(PoolSampler(pool, seed) for seed in range(1, seeds + 1))]
        chosen = [choose(measurer, problem, search(measurer, problem, each, DEFAULT_TRIALS)) for each in samplers]
        # A fresh race settles it, so that nobody keeps the noise of being picked.
        best, *others = measurer.race(
            problem, [choose(measurer, problem, long, 2 * FINALISTS), *chosen], 2 * FINAL_ROUNDS
        )
        model, *randoms = (100 * (best.speedup / other.speedup - 1) for other in others)
        model_gaps.append(model)
        random_gaps += randoms
        print(f"{problem!s:38} {len(long)} trials: ours {model:+.1f}%, random {statistics.mean(randoms):+.1f}%")
    for name, gaps in (("ours", model_gaps), ("random", random_gaps)):
        within = sum(gap <= 2 for gap in gaps) / len(gaps)
        print(f"{name}: {statistics.mean(gaps):.1f}% behind on average, and within 2% in {within:.0%} of searches")
    return recorded


def main() -> None:
    if "--recorded" in sys.argv:
        with closing(ReplayMeasurer(read_trials([RECORDING]))) as measurer:
            study(measurer, seeds=20)
        return
    with open_hardware(None, gpus="0") as hardware:
        write_trials(RECORDING, study(hardware.measurers[0], seeds=2), hardware.environment)


if __name__ == "__main__":
    main()
