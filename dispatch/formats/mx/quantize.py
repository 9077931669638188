"""Weights in the OCP Microscaling formats: blocks of 32 along K, each with one E8M0 scale.

MXFP8 elements are `torch.float8_e4m3fn`, shaped [N, K]. MXFP4 elements are e2m1, two to a `torch.uint8` with the
first in the low half, shaped [N, K / 2]. Scales are `torch.uint8`, shaped [N, K / 32].
"""

import torch
from torch import Tensor

from tuning_tables import InputError, Op, parse_op
from tuning_tables.weight_formats import MX_BLOCK

from ...tensors.observers import may_convert
from ..dequantizing import dequantizer
from .kernel import program

OPS_BY_DTYPE = {torch.float8_e4m3fn: Op.MXFP8, torch.uint8: Op.MXFP4, torch.float4_e2m1fn_x2: Op.MXFP4}
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_LARGEST_EXPONENT = {Op.MXFP8: 8, Op.MXFP4: 2}
_BIAS, _NAN = 127, 255
_ROWS_AT_ONCE = 1024


def quantize(weight: Tensor, format: Op | str = "mxfp4") -> tuple[Tensor, Tensor]:
    """Quantise a matrix to MXFP8 or MXFP4, and return its elements and scales.

    As in the OCP specification, a block's scale is the largest power of two in its amax, divided by the largest that an
    element can hold. Elements round to nearest even, and saturate. A block with NaN or infinity gets the NaN scale.
    """
    if not (op := parse_op(format)).is_mx:
        raise InputError(f"the format must be mxfp8 or mxfp4, not {op}")
    if weight.dim() != 2 or weight.shape[1] % MX_BLOCK or not weight.is_floating_point():
        raise InputError(f"an MX weight is a floating-point matrix whose K is a multiple of {MX_BLOCK}")
    pieces = [_quantize_rows(piece, op) for piece in weight.detach().split(_ROWS_AT_ONCE)]
    elements, scales = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    return elements.view(torch.float8_e4m3fn) if op is Op.MXFP8 else elements, scales


def dequantize(elements: Tensor, scales: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Return the matrix that MX elements and scales stand for. It is exact in bf16 and fp32, within their range."""
    op, n, k = read_shape(elements, scales)
    plain = elements.is_contiguous() and scales.is_contiguous() and scales.device == elements.device
    half = dtype in (torch.bfloat16, torch.float16)
    if may_convert(elements) and may_convert(scales) and plain and n * k and half and not elements.data_ptr() % 4:
        index = elements.get_device()
        if launch := dequantizer(program, op, dtype == torch.float16, index, 3, n * k // 8):
            out = torch.empty((n, k), dtype=dtype, device=elements.device)
            launch(torch._C._cuda_getCurrentRawStream(index), elements.data_ptr(), out.data_ptr(), scales.data_ptr())
            return out
    return dequantize_reference(elements, scales, dtype)


def dequantize_reference(elements: Tensor, scales: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Compute `dequantize` in PyTorch, on any device."""
    op, n, k = read_shape(elements, scales)
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise InputError(f"MX weights go with floating point of 16 bits or more, not {dtype}")
    if op is Op.MXFP8:
        values = elements.float()
    else:
        pairs = elements.view(torch.uint8)
        values = e2m1_values(torch.stack((pairs & 15, pairs >> 4), -1))
    blocks = values.reshape(n, k // MX_BLOCK, MX_BLOCK) * powers_of(scales.view(torch.uint8))[..., None]
    return blocks.flatten(1).to(dtype)


def read_shape(elements: Tensor, scales: Tensor) -> tuple[Op, int, int]:
    """Return the op, N and K of an MX weight. Raises InputError unless the tensors make one."""
    if elements.dtype not in OPS_BY_DTYPE or scales.dtype not in SCALE_DTYPES or elements.dim() != 2:
        raise InputError("an MX weight is a matrix of float8_e4m3fn or of packed uint8, with uint8 or E8M0 scales")
    op = OPS_BY_DTYPE[elements.dtype]
    n, k = elements.shape[0], elements.shape[1] * 8 // op.weight_format.weight.bits
    if k % MX_BLOCK or scales.shape != (n, k // MX_BLOCK):
        raise InputError(
            f"a {n} x {k} {op} weight needs a scale for each {MX_BLOCK} along K, not {tuple(scales.shape)}"
        )
    return op, n, k


def e2m1_values(codes: Tensor) -> Tensor:
    """Return the fp32 values of e2m1 codes, which are integers from 0 to 15."""
    codes = codes.to(torch.int16)
    return ((codes & 7) << 9).view(torch.float16).float() * torch.where(codes < 8, 2.0**14, -(2.0**14))


def powers_of(exponents: Tensor) -> Tensor:
    """Return the fp32 values of E8M0 exponents."""
    special = (exponents == 0) | (exponents == _NAN)
    return (exponents.int() << 23 | special.int() << 22).view(torch.float32)


def _quantize_rows(weight: Tensor, op: Op) -> tuple[Tensor, Tensor]:
    blocks = weight.float().unflatten(1, (weight.shape[1] // MX_BLOCK, MX_BLOCK))
    amaxes = blocks.abs().amax(2)
    exponents = ((amaxes.view(torch.int32) >> 23 & 255) - _LARGEST_EXPONENT[op]).clamp(min=0)
    finite = amaxes.isfinite()
    scaled = torch.where(finite[..., None], blocks * powers_of(2 * _BIAS - exponents)[..., None], 0).flatten(1)
    scales = torch.where(finite, exponents, _NAN).to(torch.uint8)
    if op is Op.MXFP8:
        return scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8), scales
    size = scaled.abs()  # the codes are half a unit apart up to 2, one unit up to 4, and two units up to 6
    codes = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4).clamp(max=7)
    codes = torch.where(size < 2, (2 * size).round(), codes)
    codes = codes.to(torch.uint8) | scaled.signbit().to(torch.uint8) << 3
    return codes[:, ::2] | codes[:, 1::2] << 4, scales
