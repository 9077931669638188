"""Quantising to e4m3. The kernel and the plain PyTorch form give the same bits for finite input."""

import torch
from torch import Tensor
from torch.nn import functional

from tuning_tables.weight_formats import SCALE_BLOCK, SCALE_PADDING

from ...tensors.layouts import FP8, HALF_OPS
from ...tensors.observers import may_convert
from ..mx.kernel import Mode, conversion
from .scales import read_scales, spread_blocks, spread_groups

E4M3_MAX = 448.0
_SMALLEST_PEAK = 1e-12


def quantize_activations(
    x: Tensor, scale: Tensor | None = None, *, groups: bool = False
) -> tuple[Tensor, Tensor, bool]:
    """For a matrix: its e4m3 form, its scales, and whether our kernel made them.

    The scales are `scale` if that is given, or else one for each row, or with `groups` for each 128 elements of a row.
    """
    m, k = x.shape
    mode = Mode.STATIC if scale is not None else Mode.PER_GROUP if groups else Mode.PER_TOKEN
    if may_convert(x) and x.dtype in HALF_OPS and m and k and not k % 8:
        if x.stride(1) != 1 or (x.stride(0) * 2 | x.data_ptr()) % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        index = x.get_device()
        sound = scale is None or (scale.dtype == torch.float32 and scale.numel() == 1 and scale.device == x.device)
        sound = sound and (scale is None or may_convert(scale))
        if sound and (launch := conversion(mode, x.dtype == torch.float16, index, m, k // 8, x.stride(0) // 8)):
            out = x.new_empty((m, k), dtype=FP8)
            if scale is None:
                shape = (m, -(-k // SCALE_BLOCK) if groups else 1)
                scale = x.new_empty_strided(shape, (1, m + -m % SCALE_PADDING if groups else 1), dtype=torch.float32)
            stream = torch._C._cuda_getCurrentRawStream(index)
            launch(x.data_ptr(), out.data_ptr(), scale.data_ptr(), stream)
            return out, scale, True
    return *quantize_reference(x, scale, groups=groups), False


def quantize_reference(
    x: Tensor, scale: Tensor | None = None, *, groups: bool = False, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    wide, k = x.float(), x.shape[1]
    if scale is None and groups:
        padded = functional.pad(wide, (0, -k % SCALE_BLOCK))
        scale = _scale_for(padded.unflatten(1, (-(-k // SCALE_BLOCK), SCALE_BLOCK)).abs().amax(2), power_of_two)
        return _rounded(wide, spread_groups(scale, x)), scale
    scale = _scale_for(wide.abs().amax(1, keepdim=True), power_of_two) if scale is None else scale
    scale = read_scales(scale, "the fixed scale")
    return _rounded(wide, scale), scale


def quantize_weight(weight: Tensor, *, blocks: bool = False) -> tuple[Tensor, Tensor]:
    """With a scale for each output channel, shaped [N, 1], or with `blocks` for each 128 x 128 elements."""
    pieces = [_quantize_rows(piece, blocks) for piece in weight.detach().split(8 * SCALE_BLOCK)]  # to spare memory
    return torch.cat([piece.view(torch.uint8) for piece, _ in pieces]).view(FP8), torch.cat(
        [scale for _, scale in pieces]
    )


def dequantize_weight(weight: Tensor, scales: Tensor, blocks: bool) -> Tensor:
    """Return the weight's values in fp32."""
    scales = read_scales(scales, "the weight's scale")
    return weight.float() * (spread_blocks(scales, weight) if blocks else scales)


def _quantize_rows(weight: Tensor, blocks: bool) -> tuple[Tensor, Tensor]:
    if not blocks:
        return quantize_reference(weight)
    n, k = weight.shape
    padded = functional.pad(weight.float().abs(), (0, -k % SCALE_BLOCK, 0, -n % SCALE_BLOCK))
    peaks = padded.unflatten(1, (-1, SCALE_BLOCK)).unflatten(0, (-1, SCALE_BLOCK)).amax((1, 3))
    scale = _scale_for(peaks)
    return _rounded(weight.float(), spread_blocks(scale, weight)), scale


def _scale_for(peaks: Tensor, power_of_two: bool = False) -> Tensor:
    scales = peaks.clamp(min=_SMALLEST_PEAK) * (1 / E4M3_MAX)
    return scales.double().log2().ceil().exp2().float() if power_of_two else scales


def _rounded(wide: Tensor, scale: Tensor) -> Tensor:
    return (wide * scale.reciprocal()).clamp(-E4M3_MAX, E4M3_MAX).to(FP8).contiguous()
