"""The race case of a grouped GEMM. Its baseline is our fallback, and its one rival is `torch._grouped_mm`."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

import dispatch
from dispatch.ops.moe.fallback import grouped_mm_fallback
from tuning_tables import Problem

from ..base import Gemm
from ..moe.case import ExpertCase, MoeCaseMaker
from ..moe.random_layers import Draw, ExpertLayer, random_experts, sum_by_expert


class GroupedLayer(ExpertLayer):
    def __init__(self, problem: Problem, device: str) -> None:
        op, _, n, k = problem
        generator = torch.Generator(device).manual_seed(n + k)
        (self.weights, _), self.width = random_experts(op, problem.routing.experts, n, k, generator), n

    def routed(self, topk_weights: Tensor, topk_ids: Tensor) -> tuple[Tensor, ...]:
        return (topk_ids.flatten().bincount(minlength=len(self.weights)).cumsum(0).int(),)

    def addresses(self, *routed: Tensor) -> dict[str, int]:
        return {"w": self.weights.data_ptr(), "offsets": routed[0].data_ptr()}

    def fallback(self, x: Tensor, *routed: Tensor) -> Tensor:
        return grouped_mm_fallback(x, self.weights, routed[0])

    def results(self, x: Tensor, draws: Sequence[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
        counts = (offsets.diff(prepend=offsets.new_zeros(1)) for (offsets,) in draws)
        ids = torch.cat([torch.repeat_interleave(each.long()) for each in counts])[:, None]

        def expert(chosen: int, rows: Tensor) -> Tensor:
            return rows @ self.weights[chosen].double().T

        exact = sum_by_expert(x.repeat(len(draws), 1), torch.ones_like(ids), ids, len(self.weights), self.width, expert)
        return exact, torch.cat([self.fallback(x, *draw) for draw in draws])


class GroupedCase(ExpertCase):
    def public_call(self, step: Draw) -> Tensor:
        return dispatch.grouped_mm(self.x, cast(GroupedLayer, step.layer).weights.mT, offs=step.routed[0])

    def rival_makers(self) -> Mapping[str, Callable[[], Gemm | None]]:
        return {"grouped_mm": lambda: lambda draw: torch._grouped_mm(self.x, draw.layer.weights.mT, draw.routed[0])}


class GroupedCaseMaker(MoeCaseMaker):
    layer_type, case_type = GroupedLayer, GroupedCase


CASE_MAKER = GroupedCaseMaker
