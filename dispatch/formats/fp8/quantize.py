"""Quantising to e4m3 in PyTorch. For finite input, the elementwise kernel gives the same bits."""

import torch
from torch import Tensor
from torch.nn import functional

from tuning_tables.weight_formats import SCALE_BLOCK, Scaling

from ...tensors.layouts import FP8
from .scales import read_scales, spread_blocks, spread_groups

E4M3_MAX = 448.0
_SMALLEST_AMAX = 1e-12
_ROWS_AT_ONCE = 8 * SCALE_BLOCK
"""A weight is quantised in pieces, which bounds the memory of its fp32 copy."""


def quantize_reference(
    x: Tensor, scale: Tensor | None = None, *, groups: bool = False, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """Return a matrix in e4m3, and its scales: `scale` if given, or one for each row, or with `groups` for each 128."""
    wide, k = x.float(), x.shape[1]
    if scale is None and groups:
        padded = functional.pad(wide, (0, -k % SCALE_BLOCK))
        scale = _scale_for(padded.unflatten(1, (-(-k // SCALE_BLOCK), SCALE_BLOCK)).abs().amax(2), power_of_two)
        return _to_e4m3(wide, spread_groups(scale, x)), scale
    scale = _scale_for(wide.abs().amax(1, keepdim=True), power_of_two) if scale is None else scale
    scale = read_scales(scale, "the fixed scale")
    return _to_e4m3(wide, scale), scale


def quantize_weight(weight: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """Return a weight in e4m3, and its scales: one number, [N, 1], or one for each 128 x 128 block."""
    weight = weight.detach()
    if scaling is Scaling.TENSOR:
        scale = weight.abs().max().float().clamp(min=_SMALLEST_AMAX) / E4M3_MAX
        return (weight.float() / scale).clamp(-E4M3_MAX, E4M3_MAX).to(FP8).contiguous(), scale
    pieces = (_quantize_rows(piece, scaling is Scaling.BLOCK) for piece in weight.split(_ROWS_AT_ONCE))
    values, scales = zip(*pieces, strict=True)
    return torch.cat([each.view(torch.uint8) for each in values]).view(FP8), torch.cat(scales)


def dequantize_weight(weight: Tensor, scales: Tensor, blocks: bool) -> Tensor:
    """Return the weight's values in fp32."""
    scales = read_scales(scales, "the weight's scale")
    return weight.float() * (spread_blocks(scales, weight) if blocks else scales)


def _quantize_rows(weight: Tensor, blocks: bool) -> tuple[Tensor, Tensor]:
    if not blocks:
        return quantize_reference(weight)
    n, k = weight.shape
    padded = functional.pad(weight.float().abs(), (0, -k % SCALE_BLOCK, 0, -n % SCALE_BLOCK))
    amaxes = padded.unflatten(1, (-1, SCALE_BLOCK)).unflatten(0, (-1, SCALE_BLOCK)).amax((1, 3))
    scale = _scale_for(amaxes)
    return _to_e4m3(weight.float(), spread_blocks(scale, weight)), scale


def _scale_for(amaxes: Tensor, power_of_two: bool = False) -> Tensor:
    scales = amaxes.clamp(min=_SMALLEST_AMAX) * (1 / E4M3_MAX)
    return scales.double().log2().ceil().exp2().float() if power_of_two else scales


def _to_e4m3(wide: Tensor, scale: Tensor) -> Tensor:
    return (wide * scale.reciprocal()).clamp(-E4M3_MAX, E4M3_MAX).to(FP8).contiguous()
