"""Racing the public calls against torch's, on the card."""

import itertools
import statistics
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

import dispatch
from dispatch.runtime.routes import GUESSED
from tuning_tables import GemmDispatchError, Op, Problem
from tuning_tables.buckets import DECODE_UP_TO
from tuning_tables.ops import HALF_OPS
from tuning_tables.rivals import STAND_IN

from ..measure import FINAL_ROUNDS
from ..measure.operands import Case
from ..measure.pairing import paired
from ..measure.racer import Racer
from ..measure.rivals import rival_products, tensorwise
from ..measure.timer import Product
from ..search.published import published_configs
from .bench_cases import GUESS, LOSS, Result

_ROUNDS = FINAL_ROUNDS + 4
_REPEATS = 3


def bench_case(bench: Racer, problem: Problem, off_edge: bool = False) -> Result:
    case = bench.case(problem)
    ours = partial(_dispatch_call, case)
    theirs: Product = partial(case.torch_call, out=case.d)
    if problem.op in HALF_OPS:
        theirs = partial(functional.linear, case.a)
    torch_error = bench.checker.compare(case, partial(case.torch_call, case.weights[0], case.d)).error
    hits, guesses = dispatch.stats().hits, _guesses()
    comparison = bench.checker.compare(case, lambda: case.d.copy_(ours(case.weights[0])), torch_error)
    row = dispatch.lookup(problem.m, problem.n, problem.k, problem.op).row if dispatch.stats().hits > hits else None
    guessed = _guesses() > guesses

    contenders: dict[str, Product] = {"ours": ours, "torch": theirs, "control": theirs, **rival_products(case)}
    if problem.op.is_rowwise or problem.op.is_blockwise:
        contenders[STAND_IN] = tensorwise(case)
    if problem.op.is_mx:
        wide = itertools.cycle(bench.case(problem._replace(op=Op.BF16)).weights)
        contenders["bf16"] = lambda _: functional.linear(case.a, next(wide))
    for config in published_configs(problem) if problem.op in (Op.FP8_TENSOR, Op.FP8_ROW) else ():
        with suppress(GemmDispatchError):  # it is for Hopper
            contenders["max"] = bench.product(case, config)
    for product in contenders.values():
        product(case.weights[0])

    def race(*names: str) -> dict[str, list[float]]:
        graphs = [bench.timer.capture(contenders[name], case.weights) for name in names]
        if problem.m <= DECODE_UP_TO:
            bench.timer.wait_for_clock()
        return dict(zip(names, bench.timer.race(graphs, len(case.weights), _ROUNDS), strict=True))

    times = race(*contenders)
    ratios = {name: paired(times["ours"], times[name]).speedup for name in contenders if name != "ours"}
    ratios["control"] = paired(times["control"], times["torch"]).speedup
    fault = comparison.fault(torch_error, problem.m * problem.n)
    choice, time_us = row.config.summary() if row else GUESS if guessed else "miss", statistics.median(times["ours"])
    result = Result(problem, off_edge, choice, time_us, ratios, comparison.error, torch_error, fault)
    repeats: list[float] = []
    while len(repeats) < _REPEATS and max([ratios["torch"], *repeats]) < LOSS:
        repeats.append(paired(*race("ours", "torch").values()).speedup)
    return replace(result, repeats=tuple(repeats))


def _guesses() -> int:
    return sum(miss.count for miss in dispatch.stats().by_miss if miss.reason.startswith(GUESSED))


def _dispatch_call(case: Case, weight: torch.Tensor) -> torch.Tensor:
    if case.problem.op.is_mx:
        return dispatch.mx_linear(case.a, *case.mx_parts(weight))
    if case.scale_a is None or case.scale_w is None:
        return dispatch.linear(case.a, weight)
    fast = case.problem.op.is_fast
    return dispatch.scaled_mm(case.a, weight.t(), case.scale_a, case.scale_w, use_fast_accum=fast, out=case.d)
