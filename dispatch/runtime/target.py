"""Reading a call's tensors into a `Target`: the `Call` that a backend prepares, and the output to allocate."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tuning_tables import Problem

from ..backends import ALIGNMENT, Call, ScaleStrides
from ..tensors.layouts import row_stride
from ..tensors.observers import PLAIN_TYPES

_NO_SCALES = ScaleStrides()


class Target(NamedTuple):
    """A call that our kernels can run, with the shape, strides and dtype of its output."""

    call: Call
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def target_of(
    problem: Problem,
    x: Tensor,
    others: Sequence[Tensor],
    *,
    stride_w: int,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: Tensor | None = None,
    scale_strides: ScaleStrides = _NO_SCALES,
    dependent: bool = False,
) -> Target | str:
    """Return the target of a call, or why no kernel can run it. `others` are the weight and any scales."""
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
    call = Call(op, m, n, k, stride_a, stride_w, stride_d, half_out, biased, problem.dims, scale_strides, dependent)
    return Target(call, shape, strides, dtype)
