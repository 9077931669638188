"""Random MoE layers: their weights, their launch operands, and their output in float64."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatch.formats import format_of
from dispatch.formats.base import Quantized
from dispatch.formats.int4.experts import Int4Experts, dequantize_packed
from dispatch.formats.int4.nibbles import words_of
from dispatch.formats.mx.experts import layout_of
from dispatch.ops.moe.fallback import ExpertWeights, local_ids, moe_fallback
from tuning_tables import Op, Problem
from tuning_tables.weight_formats import MX_BLOCK, Scaling

from ..base import addresses
from .routings import expert_map

_FIXED_SCALES = (0.03, 0.3)
"""The static scales of the tokens and of the gated values, which most per-tensor checkpoints have."""
_BIAS_SIZE = 0.3
_INT4_SPREAD = 4.8
"""About the standard deviation of a random int4 code less its zero point."""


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
        draw = partial(_random_int4_experts, problem) if op.is_int4 else partial(random_experts, op, count)
        weights = zip(draw(2 * n, k, generator), draw(k, n, generator), strict=True)
        names = (("w13", "w2"), ("w13_scale", "w2_scale"), ("w13_zero_points", "w2_zero_points"))
        named: dict[str, Any] = dict(zip(chain(*names), chain(*weights), strict=False))
        fixed = op.weight_format.scaling is Scaling.TENSOR
        a1_scale, a2_scale = (torch.tensor(scale, device=device) if fixed else None for scale in _FIXED_SCALES)
        places = expert_map(problem.routing, device)
        self.experts = ExpertWeights(op, a1_scale=a1_scale, a2_scale=a2_scale, expert_map=places, **named)
        if op.is_mx:
            biases = (_BIAS_SIZE * torch.randn(count, rows, generator=generator, device=device) for rows in (2 * n, k))
            biases = (each.bfloat16() if op.has_tiled_experts else each for each in biases)
            self.experts = self.experts._replace(w13_bias=next(biases), w2_bias=next(biases))
        self.width = k
        self.in_engines: dict[str, Callable[..., Tensor] | None] = {}
        """The layer as each rival has loaded it, by name. Every M shares these, since some rivals copy the weights."""

    def routed(self, topk_weights: Tensor, topk_ids: Tensor) -> tuple[Tensor, ...]:
        if self.experts.op.is_mx:  # gpt-oss's weights are a softmax, which vLLM's kernel takes for itself
            topk_weights = topk_weights / topk_weights.sum(1, keepdim=True)
        return topk_weights, topk_ids

    def addresses(self, *routed: Tensor) -> dict[str, int]:
        _, w, w2, scale_w, scale_w2, scale_a, scale_a2, _, places, bias_w, bias_w2, zeros, zeros2 = self.experts
        tensors = {"w": w, "w2": w2, "topk_weights": routed[0], "topk_ids": routed[1], "expert_map": places}
        tensors |= {"scale_w": scale_w, "scale_w2": scale_w2, "scale_a": scale_a, "scale_a2": scale_a2}
        return addresses(
            tensors | {"bias_w": bias_w, "bias_w2": bias_w2, "zero_points_w": zeros, "zero_points_w2": zeros2}
        )

    def fallback(self, x: Tensor, *routed: Tensor) -> Tensor:
        return moe_fallback(x, self.experts, routed[0], routed[1])

    def results(self, x: Tensor, draws: Sequence[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
        op, w13, w2, w13_scale, w2_scale, _, _, _, places, *_ = self.experts
        x, (topk_weights, topk_ids) = x.repeat(len(draws), 1), map(torch.cat, zip(*draws, strict=True))

        def linear(rows: Tensor, gemm: int, chosen: int) -> Tensor:
            if op.is_int4:
                packed = self.experts.int4_weights[gemm].chosen(slice(chosen, chosen + 1))
                return rows @ dequantize_packed(packed)[0].double().T
            (values, scales), bias = ((w13, w13_scale), (w2, w2_scale))[gemm], self.experts.bias(gemm)
            weight = Quantized(values[chosen], None if scales is None else scales[chosen])
            if op.is_mx and scales is not None:
                in_rows = layout_of(op).unpack_experts(values[chosen, None], scales[chosen, None])
                weight = Quantized(*(each[0] for each in in_rows))
            out = rows @ format_of(op).weight_reference(weight).T
            return out if bias is None else out + bias[chosen]

        def expert(chosen: int, tokens: Tensor) -> Tensor:
            return linear(self.experts.gated(linear(tokens, 0, chosen)), 1, chosen)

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
        return _random_mxfp4_experts(op, experts, n, k, generator)
    weights, scales = torch.empty(0), []
    for at in range(experts):
        values, scale = format_of(op).random_weight(n, k, generator)
        weights = weights if at else values.new_empty(experts, *values.shape)
        weights[at] = values / k**0.5 if scale is None else values
        scales += [] if scale is None else [scale]
    return weights, (stacked := torch.stack(scales)) / (stacked.mean() * k**0.5) if scales else None


def _random_mxfp4_experts(op: Op, experts: int, n: int, k: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return packed weights that make the input a few times larger, so that the SwiGLU clamps some of its values."""
    draw = partial(torch.randint, generator=generator, device=generator.device, dtype=torch.uint8)
    smallest = 126 - round(math.log2(k) / 2)
    elements, scales = draw(256, (experts, n, k // 2)), draw(smallest, smallest + 3, (experts, n, k // MX_BLOCK))
    return layout_of(op).pack_experts(elements, scales)


def _random_int4_experts(problem: Problem, n: int, k: int, generator: torch.Generator) -> Int4Experts:
    """Return packed weights that preserve the input's magnitude. Values that are all drawn alike need no ordering."""
    groups, count, device = problem.weight_format.groups, problem.routing.experts, generator.device
    assert groups
    draw = partial(torch.randint, generator=generator, device=device, dtype=torch.uint8)
    codes = torch.stack([words_of(draw(1, 16, (k // 16, 16 * n))) for _ in range(count)])  # with a mean of 8
    scales = 0.5 + torch.rand(shape := (count, k // groups.size, n), generator=generator, device=device)
    zero_points = words_of(draw(5, 12, shape)) if groups.zero_point else None
    return Int4Experts(codes, (scales / (_INT4_SPREAD * k**0.5)).to(format_of(problem.op).output_dtype), zero_points)
