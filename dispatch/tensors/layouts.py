"""The dtypes and memory layouts that our kernels take."""

from collections.abc import Hashable

import torch
from torch import Tensor

from tuning_tables import Op

from ..cuda import ALIGNMENT

HALF_OPS = {torch.bfloat16: Op.BF16, torch.float16: Op.FP16}
FP8 = torch.float8_e4m3fn

UNREADABLE = (AttributeError, RuntimeError, TypeError)
"""The errors from reading anything but a plain strided tensor. Torch then runs the call, or says what is wrong."""


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name without "torch."."""
    return str(dtype).removeprefix("torch.")


def signature(tensor: Tensor) -> Hashable:
    """Return everything about a tensor that can affect the choice of a launch, as a dictionary key."""
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def row_stride(tensor: Tensor) -> int | None:
    """Return the stride between a tensor's rows, or None unless they are contiguous, evenly spaced and aligned."""
    *leading, (width, step) = zip(tensor.shape, tensor.stride(), strict=True)
    leading = [(size, stride) for size, stride in reversed(leading) if size > 1]
    expected = first = leading[0][1] if leading else width
    for size, stride in leading:
        if stride != expected:
            return None
        expected *= size
    return first if step == 1 and first >= width and first * tensor.element_size() % ALIGNMENT == 0 else None


def weight_flaw(weight: Tensor) -> str | None:
    """Return why no kernel can run a weight with this layout, or None."""
    if weight.stride(1) != 1:
        return "the weight is not stored [N, K]"
    if row_stride(weight) is None or weight.shape[0] * 2 % ALIGNMENT:
        return f"the rows of the weight or the output are not a multiple of {ALIGNMENT} bytes apart"
    return None
