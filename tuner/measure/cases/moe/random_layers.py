"""Random MoE layers: their weights, their launch operands, and their output in float64."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dispatch.formats import format_of
from dispatch.formats.base import Quantized
from dispatch.formats.mx.swizzle import pack_experts, unpack_experts
from dispatch.ops.moe.fallback import ExpertWeights, local_ids, moe_fallback
from tuning_tables import Op, Problem
from tuning_tables.weight_formats import MX_BLOCK, Scaling

from ..base import addresses
from .routings import expert_map

_FIXED_SCALES = (0.03, 0.3)
"""The static scales of the tokens and of the gated values, which most per-tensor checkpoints have."""
_BIAS_SIZE = 0.3


class ExpertLayer(ABC):
    """The weights of one layer with experts. Its methods take a routing as the tensors that `routed` returns."""

    width: int
    """The number of output columns."""

    @abstractmethod
    def __init__(self, problem: Problem, device: str) -> None: ...

    @abstractmethod
    def routed(self, topk_weights: Tensor, topk_ids: Tensor) -> tuple[Tensor, ...]:
        """Return a draw of the router as the tensors that this layer's call takes."""

    @abstractmethod
    def addresses(self, *routed: Tensor) -> dict[str, int]:
        """Return the addresses of a launch's operands by name, except for `a` and `d`."""

    @abstractmethod
    def fallback(self, x: Tensor, *routed: Tensor) -> Tensor:
        """Run the layer through the fallback, and return its output."""

    @abstractmethod
    def results(self, x: Tensor, draws: Sequence[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
        """Return the float64 outputs and the fallback's outputs, each with all the draws' rows stacked."""


class Draw(NamedTuple):
    """One step of a walk: a copy of the layer, and one random routing of the tokens."""

    layer: ExpertLayer
    routed: tuple[Tensor, ...]


class MoeLayer(ExpertLayer):
    def __init__(self, problem: Problem, device: str) -> None:
        op, _, n, k = problem
        generator, count = torch.Generator(device).manual_seed(n + k), problem.routing.experts
        w13, w13_scale = random_experts(op, count, 2 * n, k, generator)
        w2, w2_scale = random_experts(op, count, k, n, generator)
        fixed = op.weight_format.scaling is Scaling.TENSOR
        a1_scale, a2_scale = (torch.tensor(scale, device=device) if fixed else None for scale in _FIXED_SCALES)
        places = expert_map(problem.routing, device)
        self.experts = ExpertWeights(op, w13, w2, w13_scale, w2_scale, a1_scale, a2_scale, expert_map=places)
        if op.is_mx:
            biases = (_BIAS_SIZE * torch.randn(count, rows, generator=generator, device=device) for rows in (2 * n, k))
            self.experts = self.experts._replace(w13_bias=next(biases), w2_bias=next(biases))
        self.width = k
        self.in_engines: dict[str, Callable[..., Tensor] | None] = {}
        """The layer as each rival has loaded it, by name. Every M shares these, since some rivals copy the weights."""

    def routed(self, topk_weights: Tensor, topk_ids: Tensor) -> tuple[Tensor, ...]:
        if self.experts.op.is_mx:  # gpt-oss's weights are a softmax, which vLLM's kernel takes for itself
            topk_weights = topk_weights / topk_weights.sum(1, keepdim=True)
        return topk_weights, topk_ids

    def addresses(self, *routed: Tensor) -> dict[str, int]:
        _, w, w2, scale_w, scale_w2, scale_a, scale_a2, _, places, bias_w, bias_w2 = self.experts
        tensors = {"w": w, "w2": w2, "topk_weights": routed[0], "topk_ids": routed[1], "expert_map": places}
        tensors |= {"scale_w": scale_w, "scale_w2": scale_w2, "scale_a": scale_a, "scale_a2": scale_a2}
        return addresses(tensors | {"bias_w": bias_w, "bias_w2": bias_w2})

    def fallback(self, x: Tensor, *routed: Tensor) -> Tensor:
        return moe_fallback(x, self.experts, routed[0], routed[1])

    def results(self, x: Tensor, draws: Sequence[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
        op, w13, w2, w13_scale, w2_scale, _, _, _, places, w13_bias, w2_bias = self.experts
        x, (topk_weights, topk_ids) = x.repeat(len(draws), 1), map(torch.cat, zip(*draws, strict=True))

        def linear(rows: Tensor, values: Tensor, scales: Tensor | None, bias: Tensor | None, chosen: int) -> Tensor:
            weight = Quantized(values[chosen], None if scales is None else scales[chosen])
            if op.is_mx and scales is not None:
                weight = Quantized(*(each[0] for each in unpack_experts(values[chosen, None], scales[chosen, None])))
            out = rows @ format_of(op).weight_reference(weight).T
            return out if bias is None else out + bias[chosen]

        def expert(chosen: int, tokens: Tensor) -> Tensor:
            gated = self.experts.gated(linear(tokens, w13, w13_scale, w13_bias, chosen))
            return linear(gated, w2, w2_scale, w2_bias, chosen)

        exact = sum_by_expert(x, topk_weights, local_ids(topk_ids, len(w13), places), len(w13), self.width, expert)
        return exact, self.fallback(x, topk_weights, topk_ids)


def sum_by_expert(
    x: Tensor, weights: Tensor, ids: Tensor, experts: int, width: int, expert: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """Return each token's weighted sum of its experts' outputs, in float64. An id equal to `experts` means none."""
    counts = ids.flatten().bincount(minlength=experts)[:experts].tolist()
    order = ids.flatten().argsort()[: sum(counts)]
    tokens, shares = (order // ids.shape[1]).split(counts), weights.flatten()[order, None].split(counts)
    total = x.new_zeros(len(x), width, dtype=torch.float64)
    for chosen, rows, share in zip(range(experts), tokens, shares, strict=True):
        if len(rows):
            total.index_add_(0, rows, expert(chosen, x[rows].double()) * share)
    return total


def random_experts(op: Op, experts: int, n: int, k: int, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
    """Return random weights that preserve the input's magnitude, and scales that differ enough to show a wrong one."""
    if op.is_mx:
        return _random_mxfp4_experts(experts, n, k, generator)
    weights, scales = torch.empty(0), []
    for at in range(experts):
        values, scale = format_of(op).random_weight(n, k, generator)
        weights = weights if at else values.new_empty(experts, *values.shape)
        weights[at] = values / k**0.5 if scale is None else values
        scales += [] if scale is None else [scale]
    return weights, (stacked := torch.stack(scales)) / (stacked.mean() * k**0.5) if scales else None


def _random_mxfp4_experts(experts: int, n: int, k: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return swizzled weights that make the input a few times larger, so that the SwiGLU clamps some of its values."""
    draw = partial(torch.randint, generator=generator, device=generator.device, dtype=torch.uint8)
    smallest = 126 - round(math.log2(k) / 2)
    return pack_experts(draw(256, (experts, n, k // 2)), draw(smallest, smallest + 3, (experts, n, k // MX_BLOCK)))
