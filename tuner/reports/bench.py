"""Racing the public calls against torch's, on the GPU."""

import itertools
import statistics
from contextlib import suppress
from functools import partial
from typing import cast

import torch
from torch.nn import functional

import dispatch
from dispatch.runtime.routes import GUESSED
from tuning_tables import GemmDispatchError, Op, Problem, Row
from tuning_tables.buckets import DECODE_UP_TO
from tuning_tables.ops import HALF_OPS, SCALE_BLOCK
from tuning_tables.rivals import STAND_IN

from ..measure import FINAL_ROUNDS
from ..measure.case import Product
from ..measure.experts.case import ExpertCase
from ..measure.experts.layers import Draw, GroupedLayer, MoeLayer
from ..measure.gated_case import GatedCase
from ..measure.lora_case import LoraCase
from ..measure.matrix_case import MatrixCase
from ..measure.operands import Matrices
from ..measure.pairing import paired
from ..measure.racer import Racer
from ..measure.rivals import tensorwise
from ..search.max_configs import published_configs
from .bench_results import GUESS, LOSS, BenchResult

_ROUNDS = FINAL_ROUNDS + 4
_REPEATS = 3


def bench_case(bench: Racer, problem: Problem, off_edge: bool = False) -> list[BenchResult]:
    """One result for each routing of an expert GEMM, and one for any other."""
    case = bench.case(problem)
    assert isinstance(case, MatrixCase | ExpertCase | GatedCase | LoraCase)
    contenders, checked = _contenders(bench, case)
    hits, guesses = dispatch.stats().hits, _guesses()
    error, fault = bench.check(case, checked)
    choice = GUESS if _guesses() > guesses else "miss"
    if dispatch.stats().hits > hits and (row := _row_for(problem)):
        choice = row.config.summary()
    for product in contenders.values():
        product(case.first_step)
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
        return BenchResult(problem, off_edge, choice, *facts, routing=walk if problem.op.has_experts else None)

    return [result(walk) for walk in case.walks]


def _contenders(
    bench: Racer, case: MatrixCase | ExpertCase | GatedCase | LoraCase
) -> tuple[dict[str, Product], Product]:
    """And ours in the form that the case checks."""
    if isinstance(case, LoraCase):
        return {"ours": case.public_call, "control": case.public_call, **bench.rivals(case)}, case.public_call
    if isinstance(case, GatedCase):
        pair = case.torch_product()
        return {"ours": case.public_call, "torch": pair, "control": pair, **bench.rivals(case)}, case.public_call
    contenders = _matrix_contenders(bench, case) if isinstance(case, MatrixCase) else _expert_contenders(bench, case)
    d = case.matrices.d if isinstance(case, MatrixCase) else case.d
    return contenders, lambda step: d.copy_(cast(torch.Tensor, contenders["ours"](step)))


def _matrix_contenders(bench: Racer, case: MatrixCase) -> dict[str, Product]:
    problem, matrices = case.problem, case.matrices
    theirs = partial(functional.linear, matrices.a) if problem.op in HALF_OPS else case.torch_product()
    contenders: dict[str, Product] = {"ours": partial(_dispatch_call, matrices), "torch": theirs, "control": theirs}
    contenders |= bench.rivals(case)
    if problem.op.is_rowwise or problem.op.is_blockwise:
        contenders[STAND_IN] = tensorwise(matrices)
    if problem.op.is_mx:
        wide = itertools.cycle(*bench.case(problem._replace(op=Op.BF16)).walks.values())
        contenders["bf16"] = lambda _: functional.linear(matrices.a, next(wide))
    for config in published_configs(problem) if problem.op in (Op.FP8_TENSOR, Op.FP8_ROW) else ():
        with suppress(GemmDispatchError):  # it is for Hopper
            contenders["max"] = bench.product(case, config)
    return contenders


def _expert_contenders(bench: Racer, case: ExpertCase) -> dict[str, Product]:
    def ours(draw: Draw) -> torch.Tensor:
        layer, routed = draw
        if isinstance(layer, GroupedLayer):
            return dispatch.grouped_mm(case.x, layer.weights.mT, offs=routed[0])
        assert isinstance(layer, MoeLayer)
        op, w13, w2, w13_scale, w2_scale, a1_scale, a2_scale, _, expert_map = layer.experts
        return dispatch.moe(
            *(case.x, w13, w2, routed[0], routed[1]),
            w13_scale=w13_scale,
            w2_scale=w2_scale,
            a1_scale=a1_scale,
            a2_scale=a2_scale,
            global_num_experts=case.problem.routing.global_experts,
            expert_map=expert_map,
            block_shape=(SCALE_BLOCK, SCALE_BLOCK) if op.is_blockwise else None,
        )

    return {"ours": ours, "control": ours, **bench.rivals(case)}


def _row_for(problem: Problem) -> Row | None:
    return dispatch.lookup(problem.m, problem.n, problem.k, problem.op, **dict(problem.dims)).row


def _guesses() -> int:
    return sum(miss.count for miss in dispatch.stats().by_miss if miss.reason.startswith(GUESSED))


def _dispatch_call(case: Matrices, weight: torch.Tensor) -> torch.Tensor:
    if case.problem.op.is_mx:
        return dispatch.mx_linear(case.a, *case.mx_parts(weight))
    if case.scale_a is None or case.scale_w is None:
        return dispatch.linear(case.a, weight)
    fast = case.problem.op.is_fast
    return dispatch.scaled_mm(case.a, weight.t(), case.scale_a, case.scale_w, use_fast_accum=fast, out=case.d)
