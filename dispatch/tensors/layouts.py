"""The dtypes and layouts that our kernels take, and the launch that some tensors need."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuning_tables import Op, Problem

from ..backends import ALIGNMENT, Call
from .observers import PLAIN_TYPES

HALF_OPS = {torch.bfloat16: Op.BF16, torch.float16: Op.FP16}
FP8 = torch.float8_e4m3fn

UNREADABLE = (AttributeError, RuntimeError, TypeError)
"""Raised on reading what is not a plain strided tensor. Torch then runs the call, or says what is wrong."""


class Target(NamedTuple):
    """What our kernels need of one call: its numbers, and the output to make."""

    call: Call
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def signature(tensor: Tensor) -> Hashable:
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def target_of(
    problem: Problem,
    x: Tensor,
    others: Sequence[Tensor],
    *,
    stride_w: int,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: Tensor | None = None,
    **fields: Any,
) -> Target | str:
    """Or why no kernel can run the call. `others` are the weight and any scales, and `fields` go into its `Call`."""
    op, m, n, k = problem
    for tensor in (x, bias, out, *others):
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.device != x.device):
            return "an operand is a tensor subclass, or on another device"
    if bias is not None and (bias.dtype != dtype or bias.shape != (n,) or not bias.is_contiguous()):
        return "the bias is not a contiguous vector of the output's dtype"
    if (stride_a := row_stride(x)) is None:
        return f"the input's rows are not contiguous, evenly spaced and a multiple of {ALIGNMENT} bytes apart"
    if out is not None and (out.shape != (m, n) or out.dtype != dtype):
        return "`out` has another shape or dtype"
    if (stride_d := n if out is None else row_stride(out)) is None:
        return f"`out`'s rows are not contiguous and a multiple of {ALIGNMENT} bytes apart"
    shape = (*x.shape[:-1], n)
    strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
    half_out, biased = dtype == torch.float16, bias is not None
    call = Call(op, m, n, k, stride_a, stride_w, stride_d, half_out, bias=biased, dims=problem.dims)
    return Target(call._replace(**fields), shape, strides, dtype)


def row_stride(tensor: Tensor) -> int | None:
    """The one distance between all its rows, if they are contiguous, aligned and do not overlap."""
    *leading, (width, step) = zip(tensor.shape, tensor.stride(), strict=True)
    leading = [(size, stride) for size, stride in reversed(leading) if size > 1]
    expected = first = leading[0][1] if leading else width
    for size, stride in leading:
        if stride != expected:
            return None
        expected *= size
    return first if step == 1 and first >= width and first * tensor.element_size() % ALIGNMENT == 0 else None


def weight_flaw(weight: Tensor) -> str | None:
    """Why no row could serve a weight that is laid out like this, or None."""
    if weight.stride(1) != 1:
        return "the weight is not stored [N, K]"
    if row_stride(weight) is None or weight.shape[0] * 2 % ALIGNMENT:
        return f"the rows of the weight or the output are not a multiple of {ALIGNMENT} bytes apart"
    return None
