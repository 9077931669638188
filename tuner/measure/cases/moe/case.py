"""The race case of an MoE layer. Its two walks are random draws of a uniform routing, and of a skewed one."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor

import dispatch
from dispatch.formats import format_of
from tuning_tables import Problem

from ...cold_l2 import copies_to_evict
from ...rivals.installed import rival_names
from ...rivals.moe import EngineLayerCall, engine_layer_call
from ..base import Capture, Case, CaseMaker, Gemm, Verdict
from . import draws_walked
from .check import Reference
from .random_layers import Draw, ExpertLayer, MoeLayer
from .routings import SKEWS, Router


class ExpertCase(Case):
    """What the cases of MoE layers and of grouped GEMMs share. There is one walk for each kind of routing."""

    walks: Mapping[str, Sequence[Draw]]
    slow_torch = True

    def __init__(self, problem: Problem, layers: Sequence[ExpertLayer], draws: int, generator: torch.Generator) -> None:
        op, m, _, k = problem
        self.problem, self.walks, device = problem, {}, generator.device
        sizes = 0.5 + torch.rand(m, 1, generator=generator, device=device)
        self.x = (sizes * torch.randn(m, k, generator=generator, device=device)).to(format_of(op).output_dtype)
        self.guarded_d = self.x.new_empty(m + 1, layers[0].width)
        self.d = self.guarded_d[:-1]
        for name, skew in SKEWS.items():
            routers = [(layer, Router(problem.routing, skew, generator)) for layer in layers[:draws]]
            turns = (routers[at % len(routers)] for at in range(draws))
            self.walks[name] = [Draw(layer, layer.routed(*router.draw(m))) for layer, router in turns]

    @cached_property
    def _references(self) -> dict[str, Reference]:
        layer, terms = self.first_step.layer, min(self.problem.n, self.problem.k)
        results = ((name, layer.results(self.x, [draw.routed for draw in walk])) for name, walk in self.walks.items())
        return {name: Reference(exact, fallback, terms) for name, (exact, fallback) in results}

    @property
    def torch_error(self) -> float:
        return max(reference.fallback_error for reference in self._references.values())

    def torch_gemm(self) -> Gemm:
        return lambda draw: self.d.copy_(draw.layer.fallback(self.x, *draw.routed))

    def kernel_gemm(self, launch: Callable[..., None], stream: int) -> Gemm:
        a, d = self.x.data_ptr(), self.d.data_ptr()
        return lambda draw: launch(stream, a=a, d=d, **draw.layer.addresses(*draw.routed))

    def check(self, gemm: Gemm, capture: Capture) -> Verdict:
        return self._check(gemm, capture, _routed)

    def check_returned(self, gemm: Gemm, capture: Capture) -> Verdict:
        run, inputs = (gemm.run, gemm.inputs) if isinstance(gemm, EngineLayerCall) else (gemm, _routed)
        return self._check(lambda draw: self.d.copy_(cast(Tensor, run(draw))), capture, inputs)

    def _check(self, gemm: Gemm, capture: Capture, inputs: Callable[[Draw], tuple[Tensor, ...]]) -> Verdict:
        """Check one captured graph on every draw, changing the routing under it. `inputs` returns a draw's routing.

        The verdict has the largest error of any walk, since a rival is judged by that alone.
        """
        fixed = Draw(self.first_step.layer, tuple(each.clone() for each in inputs(self.first_step)))
        gemm(fixed)
        replay, errors, faults = capture(gemm, fixed), [], []
        for name, walk in self.walks.items():
            outputs = self.guarded_d.new_empty(len(walk), *self.guarded_d.shape)
            for draw, output in zip(walk, outputs, strict=True):
                for place, values in zip(fixed.routed, inputs(draw), strict=True):
                    place.copy_(values)
                self.guarded_d.fill_(math.nan)
                replay()
                output.copy_(self.guarded_d)
            error, fault = self._references[name].judge(outputs)
            errors.append(error)
            faults += [f"with {name} routing, {fault}"] if fault else []
        return Verdict(float(torch.tensor(errors, dtype=torch.float64).max()), next(iter(faults), None))  # keeps NaN


class MoeCase(ExpertCase):
    _before_hit: Callable[[], object] | None = None
    """The `before_hit` of a rival that has been made. A race makes its rivals before any other contender."""

    def kernel_gemm(self, launch: Callable[..., None], stream: int) -> Gemm:
        ours, before = super().kernel_gemm(launch, stream), self._before_hit
        return ours if before is None else lambda draw: (before(), ours(draw))

    def public_call(self, step: Draw) -> Tensor:
        named = cast(MoeLayer, step.layer).experts.arguments()
        named["global_num_experts"] = self.problem.routing.global_experts
        return dispatch.moe(self.x, topk_weights=step.routed[0], topk_ids=step.routed[1], **named)

    def rival_makers(self) -> Mapping[str, Callable[[], Gemm | None]]:
        return {name: partial(self._rival, name) for name in rival_names(self.problem)}

    def _rival(self, name: str) -> EngineLayerCall | None:
        draws = [draw for walk in self.walks.values() for draw in walk]
        if (rival := engine_layer_call(name, self.x, self.problem.routing.top_k, draws)) and rival.before_hit:
            self._before_hit = rival.before_hit
        return rival


class MoeCaseMaker(CaseMaker):
    """One layer's weights. Only a layer that is small enough to stay in L2 has copies."""

    layer_type: type[ExpertLayer] = MoeLayer
    case_type: type[ExpertCase] = MoeCase

    def __init__(self, problem: Problem, l2_bytes: int, device: str) -> None:
        layer = self.layer_type(problem, device)
        self._layers = [layer, *(copy.deepcopy(layer) for _ in range(layers_walked(problem, l2_bytes) - 1))]
        self._l2_bytes, self._device = l2_bytes, device

    def case(self, problem: Problem) -> ExpertCase:
        draws = draws_walked(problem, self._l2_bytes)
        return self.case_type(problem, self._layers, draws, torch.Generator(self._device).manual_seed(problem.m))


def layers_walked(problem: Problem, l2_bytes: int) -> int:
    """Return how many copies of the layer a walk's draws take turns on."""
    return copies_to_evict(problem.routing.experts * problem.op.weight_bytes(problem.weight_elements), l2_bytes)


def _routed(draw: Draw) -> tuple[Tensor, ...]:
    return draw.routed


CASE_MAKER = MoeCaseMaker
