"""Quantising a matrix to int4 by rounding to nearest, and dequantising it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from tuning_tables import InputError

from ...tensors.observers import may_convert
from ..dequantizing import dequantizer
from .kernel import program
from .packing import (
    LARGEST_CODE,
    MIDDLE_CODE,
    OPS_BY_DTYPE,
    Int4Weight,
    check_dtype,
    check_shape,
    check_weight,
    pack,
    stored_group_size,
    unpack,
)

_ROWS_AT_ONCE = 1024
_ELEMENTS_PER_THREAD = 16


def quantize(
    weight: Tensor, group_size: int = 128, *, zero_points: bool = False, dtype: torch.dtype | None = None
) -> Int4Weight:
    """Quantise a matrix [N, K] to int4, with a scale for each `group_size` elements of a row, or with -1 for each row.

    The 16 codes span a group's values and zero: evenly about zero, or with `zero_points` from least to greatest.
    `dtype` is that of the activations. The default is fp16 for an fp16 weight, and bf16 for any other.
    """
    if not isinstance(weight, Tensor) or weight.dim() != 2 or not weight.is_floating_point():
        raise InputError("only a floating-point matrix can be quantised to int4")
    n, k = weight.shape
    check_shape(n, k)
    stored_group_size(group_size, k)
    check_dtype(dtype := dtype or (torch.float16 if weight.dtype == torch.float16 else torch.bfloat16))
    size = k if group_size == -1 else group_size
    pieces = [_quantize_rows(rows, size, zero_points, dtype) for rows in weight.detach().split(_ROWS_AT_ONCE)]
    codes, scales, zeros = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    return pack(codes, scales, zeros if zero_points else None, group_size=group_size)


def dequantize(weight: Int4Weight, dtype: torch.dtype | None = None) -> Tensor:
    """Return the matrix [N, K] that a weight stands for, rounded once to `dtype`. The default is the weight's own."""
    check_weight(weight)
    tensors, dtype = [each for each in weight if each is not None], dtype or weight.dtype
    readable = all(may_convert(each) and each.is_contiguous() for each in tensors)
    if readable and dtype in OPS_BY_DTYPE:
        index = weight.codes.get_device()
        if launch := dequantize_launch(weight, dtype, index):
            out = torch.empty((weight.n, weight.k), dtype=dtype, device=weight.codes.device)
            addresses = (0 if each is None else each.data_ptr() for each in (*weight, out))
            launch(torch._C._cuda_getCurrentRawStream(index), *addresses)
            return out
    return dequantize_reference(weight, dtype)


def dequantize_launch(weight: Int4Weight, dtype: torch.dtype, index: int) -> Callable[..., None] | None:
    """Return the launch of the dequantise kernel on a GPU, or None.

    It takes the stream, and the addresses of the codes, the scales, the offsets (0 for none) and the output.
    """
    threads, sizes = weight.n * weight.k // _ELEMENTS_PER_THREAD, (weight.n, weight.k, weight.group_size)
    return dequantizer(program, weight.op, dtype == torch.float16, index, 4, threads, *sizes)


def dequantize_reference(weight: Int4Weight, dtype: torch.dtype | None = None) -> Tensor:
    """Compute `dequantize` in PyTorch, on any device. It is exact in fp32."""
    codes, scales, zero_points = unpack(weight)
    if not (dtype := dtype or weight.dtype).is_floating_point or dtype.itemsize < 2:
        raise InputError(f"int4 weights go with floating point of 16 bits or more, not {dtype}")
    centres = MIDDLE_CODE if zero_points is None else zero_points[..., None]
    values = (_in_groups(codes, weight.group_size) - centres) * scales.float()[..., None]
    return values.flatten(1).to(dtype).contiguous()


def _in_groups(matrix: Tensor, size: int) -> Tensor:
    """Return a matrix in fp32, shaped [N, groups, size]. Zeros fill a short last group."""
    return pad(matrix.float(), (0, -matrix.shape[1] % size)).reshape(len(matrix), -1, size)


def _quantize_rows(weight: Tensor, size: int, zero_points: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, scales and zero points of some rows. The codes are chosen for the scales as they are stored."""
    groups = _in_groups(weight, size)
    if not groups.isfinite().all():
        raise InputError("a weight with NaN or infinity cannot be quantised to int4")
    least, greatest = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    span = greatest - least if zero_points else 2 * torch.maximum(greatest, -least)
    scales = (span / LARGEST_CODE).to(dtype)
    steps = scales.float().where(scales != 0, 1)
    zeros = (-least / steps).round().clamp(max=LARGEST_CODE) if zero_points else torch.full_like(steps, MIDDLE_CODE)
    codes = ((groups / steps[..., None]).round() + zeros[..., None]).clamp(0, LARGEST_CODE)
    return codes.flatten(1)[:, : weight.shape[1]].to(torch.uint8), scales, zeros.to(torch.uint8)
