"""Reading a call's tensors into a `Target`: the `Call` that a backend prepares, and the operands of its launch."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tuning_tables import Problem

from ..backends import Call, ScaleStrides
from ..cuda import ALIGNMENT
from ..tensors.layouts import row_stride
from ..tensors.observers import PLAIN_TYPES

_NO_SCALES = ScaleStrides()
_MATRICES = frozenset({"a", "w", "d"})

NamedTensors = Mapping[str, Tensor | None]
"""A call's tensors, by the names that its launch takes. Their order is that of `Handler.run`."""


class Output(NamedTuple):
    """The layout of a tensor that a launch allocates and writes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class KernelOperands(NamedTuple):
    """The tensors of a launch, by the names that it takes their addresses under."""

    inputs: tuple[str | None, ...]
    """A name for each argument of `Handler.run`, or None for one that this form of call leaves out."""
    outputs: Mapping[str, Output]
    """Empty if the caller gives the output, as the input `d`."""
    aligned: frozenset[str] = _MATRICES
    """The operands that must start on a multiple of `ALIGNMENT` bytes."""


class Target(NamedTuple):
    """A call that our kernels can run."""

    call: Call
    operands: KernelOperands


def input_names(tensors: NamedTensors) -> tuple[str | None, ...]:
    """Return the `KernelOperands.inputs` of these tensors."""
    return tuple(None if tensor is None else name for name, tensor in tensors.items())


def target_of(
    problem: Problem,
    tensors: NamedTensors,
    *,
    stride_w: int,
    dtype: torch.dtype,
    scale_strides: ScaleStrides = _NO_SCALES,
    dependent: bool = False,
    also_aligned: tuple[str, ...] = (),
) -> Target | str:
    """Return the target of a GEMM, or why no kernel can run it. The tensors are `a`, `w`, and perhaps `bias` or `d`."""
    (op, m, n, k), x, bias, out = problem, tensors["a"], tensors.get("bias"), tensors.get("d")
    assert x is not None
    if any(
        each is not None and (type(each) not in PLAIN_TYPES or each.device != x.device) for each in tensors.values()
    ):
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
    outputs = {"d": Output(shape, strides, dtype)} if out is None else {}
    half_out, biased = dtype == torch.float16, bias is not None
    call = Call(op, m, n, k, stride_a, stride_w, stride_d, half_out, biased, problem.dims, scale_strides, dependent)
    return Target(call, KernelOperands(input_names(tensors), outputs, _MATRICES.union(also_aligned)))
