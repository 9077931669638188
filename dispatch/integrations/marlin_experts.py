"""Which of the expert layers that an engine keeps for its Marlin kernel our kernels can read."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tuning_tables import Op
from tuning_tables.families.moe import TILED_K_MULTIPLE, TILED_N_MULTIPLE
from tuning_tables.ops import shape_fault
from tuning_tables.rivals import tiled_experts_fault
from tuning_tables.weight_formats import MX_BLOCK

from ..formats import format_of
from ..formats.int4.experts import pack_experts
from ..formats.int4.packing import LARGEST_CODE, MIDDLE_CODE, pack
from ..formats.mx import marlin as mxfp4
from ..ops.moe.fallback import ExpertWeights, moe_fallback

MarlinLoader = Callable[[ExpertWeights, torch.dtype, int], Callable[[Tensor, Tensor, Tensor], Tensor]]
"""Takes our weights, the tokens' dtype and top_k. Returns an engine's Marlin as a function of tokens and routing."""

_PROBE_EXPERTS, _PROBE_TOKENS, _PROBE_N, _PROBE_K = 2, 8, 2 * TILED_N_MULTIPLE, 2 * TILED_K_MULTIPLE
_PROBE_TOLERANCE = 0.03
"""Rounding moves the probe's result by under 1% of its size, and any value in a wrong place by far more."""


def sizes_fault(experts: ExpertWeights) -> str | None:
    """Return why our kernels and Marlin cannot share the tensors of a layer of these sizes, or None."""
    _, k, n = experts.sizes
    if experts.op.is_int4 and experts.int4_weights[1].group_size == n:
        return "its w2 has one scale for each channel, which Marlin keeps in another order"
    return shape_fault(experts.op, n, k)


def layout_fault(engine: str, capability: Iterable[int], load: MarlinLoader, experts: ExpertWeights) -> str | None:
    """Return why our kernels cannot read a layer on this GPU as the installed Marlin does, or None."""
    major, minor = capability
    if fault := tiled_experts_fault(engine, experts.op, 10 * major + minor):
        return fault
    group_size = experts.int4_weights[0].group_size if experts.op.is_int4 else MX_BLOCK
    has_zero_points = experts.w13_zero_points is not None
    return sizes_fault(experts) or _probe(load, experts.op, group_size, has_zero_points, experts.w13.device)


def with_marlin_zero_points(experts: ExpertWeights) -> ExpertWeights:
    """Return a layer of ours as Marlin reads it. Only its zero points are copied."""
    if not experts.op.is_int4:
        return experts
    first, second = (each.with_marlin_zero_points().zero_points for each in experts.int4_weights)
    return experts._replace(w13_zero_points=first, w2_zero_points=second)


@cache
def _probe(load: MarlinLoader, op: Op, group_size: int, has_zero_points: bool, device: torch.device) -> str | None:
    """Have Marlin run a small random layer of ours. Return None if it gives our result, and else what went wrong."""
    generator, dtype = torch.Generator().manual_seed(0), format_of(op).output_dtype
    tensors: dict[str, Any] = {}
    for gemm, rows, k in (("w13", 2 * _PROBE_N, _PROBE_K), ("w2", _PROBE_K, _PROBE_N)):
        parts = _random_weight(op, rows, k, group_size, has_zero_points, generator)
        tensors |= {gemm + suffix: each for suffix, each in parts.items() if each is not None}
    x = torch.randn(_PROBE_TOKENS, _PROBE_K, generator=generator, device="cpu").to(dtype)
    weights, ids = torch.rand(_PROBE_TOKENS, _PROBE_EXPERTS, generator=generator, device="cpu").topk(_PROBE_EXPERTS)
    routed = (x, weights.float(), ids.int())
    expected = moe_fallback(x, ExpertWeights(op, **tensors), *routed[1:]).float()
    tensors = {name: each.to(device) for name, each in tensors.items()}
    try:
        out = load(ExpertWeights(op, **tensors), dtype, _PROBE_EXPERTS)(*(each.to(device) for each in routed)).cpu()
    except Exception as error:  # another project's code may fail in any way
        return f"Marlin's layout could not be checked: {error!r:.200}"
    is_ours = (out - expected).norm() <= _PROBE_TOLERANCE * expected.norm()
    return None if is_ours else "this release of Marlin reads its experts in another way"


def _random_weight(
    op: Op, rows: int, k: int, group_size: int, has_zero_points: bool, generator: torch.Generator
) -> dict[str, Tensor | None]:
    """Return one GEMM's tensors, by the end of their names in `ExpertWeights`. Neighbouring groups differ widely."""

    def integers(end: int, columns: int) -> Tensor:
        shape = (_PROBE_EXPERTS, rows, columns)
        return torch.randint(end, shape, generator=generator, dtype=torch.uint8, device="cpu")

    groups, dtype = k // group_size, format_of(op).output_dtype
    if op.is_mx:
        elements, scales = mxfp4.pack_experts(integers(256, k // 2), integers(3, groups) + 120)
        return {"": elements, "_scale": scales, "_bias": integers(8, 1).squeeze(2).to(dtype) - 4}
    sizes = (integers(8, groups) + 1).to(dtype) / (MIDDLE_CODE * k)
    parts = (integers(LARGEST_CODE + 1, k), sizes, *[integers(LARGEST_CODE + 1, groups)] * has_zero_points)
    packed = pack_experts([pack(*each) for each in zip(*parts, strict=True)])
    return dict(zip(("", "_scale", "_zero_points"), packed, strict=True))
