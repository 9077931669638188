"""The dtypes and layouts that our kernels take, and the launch that some tensors need."""

from collections.abc import Hashable

import torch
from torch import Tensor

from tuning_tables import Op

from ..cuda import ALIGNMENT

HALF_OPS = {torch.bfloat16: Op.BF16, torch.float16: Op.FP16}
FP8 = torch.float8_e4m3fn

UNREADABLE = (AttributeError, RuntimeError, TypeError)
"""Raised on reading what is not a plain strided tensor. Torch then runs the call, or says what is wrong."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def signature(tensor: Tensor) -> Hashable:
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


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
