"""Timing the public calls against torch's and the rivals', on the GPU."""

import statistics
from contextlib import suppress

import dispatch
from tuning_tables import GemmDispatchError, Problem, Row
from tuning_tables.buckets import DECODE_UP_TO
from tuning_tables.policy import GUESSED

from ..measure import FINAL_ROUNDS
from ..measure.cases.base import Case, Gemm
from ..measure.pairing import paired
from ..measure.racer import Racer
from ..search.max_configs import published_configs
from .bench_results import GUESS, LOSS, BenchResult

_ROUNDS = FINAL_ROUNDS + 4
_REPEATS = 3


def bench_case(bench: Racer, problem: Problem, off_edge: bool = False) -> list[BenchResult]:
    """Check and time the public call on one problem. Return a result for each of its case's walks."""
    case = bench.case(problem)
    contenders = _contenders(bench, case)
    hits, guesses = dispatch.stats().hits, _guesses()
    error, fault = bench.check_returned(case, case.public_call)
    choice = GUESS if _guesses() > guesses else "miss"
    if dispatch.stats().hits > hits and (row := _row_for(problem)):
        choice = row.config.summary()
    for gemm in contenders.values():
        gemm(case.first_step)
    slow_torch_us = bench.time_slow_torch(case) if case.slow_torch else {}

    def race(walk: str, *names: str) -> dict[str, list[float]]:
        steps, names = case.walks[walk], tuple(name for name in names if name in contenders)
        graphs = [bench.timer.capture(contenders[name], steps) for name in names]
        if problem.m <= DECODE_UP_TO:
            bench.timer.wait_for_clock()
        times = dict(zip(names, bench.timer.race(graphs, len(steps), _ROUNDS), strict=True))
        return {"torch": [slow_torch_us[walk]] * _ROUNDS} | times if slow_torch_us else times

    def result(walk: str) -> BenchResult:
        times = race(walk, *contenders)
        ratios = {name: paired(times["ours"], times[name]).speedup for name in times if name != "ours"}
        ratios["control"] = paired(times["control"], times["ours" if case.slow_torch else "torch"]).speedup
        repeats: list[float] = []
        while len(repeats) < _REPEATS and max([ratios["torch"], *repeats]) < LOSS:
            again = race(walk, "ours", "torch")
            repeats.append(paired(again["ours"], again["torch"]).speedup)
        facts = (statistics.median(times["ours"]), ratios, error, case.torch_error, fault, tuple(repeats))
        return BenchResult(problem, off_edge, choice, *facts, routing=walk if len(case.walks) > 1 else None)

    return [result(walk) for walk in case.walks]


def _contenders(bench: Racer, case: Case) -> dict[str, Gemm]:
    """Return what is timed, by name. "control" repeats torch, or our own call where torch is too slow to repeat."""
    contenders: dict[str, Gemm] = {"ours": case.public_call}
    if case.slow_torch:
        contenders["control"] = case.public_call
    else:
        contenders["torch"] = contenders["control"] = case.bench_baseline()
    contenders |= bench.rivals(case) | case.bench_extras(bench.case)
    for config in () if case.problem.op.is_fast else published_configs(case.problem):
        with suppress(GemmDispatchError):  # MAX's configs are for Hopper
            contenders["max"] = bench.gemm(case, config)
    return contenders


def _row_for(problem: Problem) -> Row | None:
    return dispatch.lookup(problem.m, problem.n, problem.k, problem.op, **dict(problem.dims)).row


def _guesses() -> int:
    return sum(miss.count for miss in dispatch.stats().by_miss if miss.reason.startswith(GUESSED))
