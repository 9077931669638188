"""The dense GEMM inside a gated or LoRA call, in 16 bits or FP8."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuning_tables import Op, Problem

from ...errors import InputError
from ...runtime import state
from ...runtime.selection import Request
from ...runtime.target import Target, input_names
from ...tensors.observers import PLAIN_TYPES, needs_grad
from . import half, scaled


class GemmOperands(NamedTuple):
    """A GEMM's tensors as `scaled_mm` takes them: `b` is the transposed weight. 16-bit operands have no scales."""

    a: Tensor
    b: Tensor
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    bias: Tensor | None = None


def operands_of(
    a: Tensor, weight: Tensor, scale_a: Tensor | None, weight_scale: Tensor | None, bias: Tensor | None
) -> GemmOperands:
    """Return the `GemmOperands` of a public call, whose weight is [N, K] and whose weight scales are laid out alike.

    `a` must already be a matrix, but its scales may still have the tokens' leading shape.
    """
    if weight_scale is None:
        return GemmOperands(a, weight.t(), scale_a, None, bias)
    if not (isinstance(scale_a, Tensor) and isinstance(weight_scale, Tensor)):
        raise InputError("each of x_scale and weight_scale must be a tensor")
    scale_a = scale_a.flatten(0, -2) if scale_a.dim() > 2 else scale_a
    return GemmOperands(a, weight.t(), scale_a, weight_scale.t() if weight_scale.dim() == 2 else weight_scale, bias)


def may_be_opaque(x: Tensor, *parameters: Tensor | None) -> bool:
    """Return whether `torch.compile` may treat the whole call as one custom op: no autograd, autocast or subclass."""
    plain = all(each is None or type(each) in PLAIN_TYPES for each in parameters)
    return plain and not needs_grad(x, *parameters) and not torch.is_autocast_enabled(x.device.type)


def base_gemm(
    operands: GemmOperands, dtype: torch.dtype, fast: bool, dependent: bool = False, constant: bool = False
) -> Tensor:
    """Run the GEMM alone, dispatched by its own dense rows."""
    a, b, scale_a, scale_b, bias = operands
    if scale_a is None or scale_b is None:
        if is_dynamo_compiling():
            return half.linear(a, b.t(), bias)
        outputs = half.run_linear(a, b.t(), bias, False, dependent, constant)
        return outputs[0] if outputs else torch.nn.functional.linear(a, b.t(), bias)
    if is_dynamo_compiling():
        return scaled.scaled_mm(a, b, scale_a, scale_b, bias, None, dtype, fast)
    return scaled.scaled_gemm((a, b, scale_a, scale_b), bias, dtype, fast, dependent, constant)


def gemm_request(operands: GemmOperands, fast: bool) -> Request | None:
    """Return the lookup request for the base GEMM alone."""
    a, b, scale_a, scale_b, _ = operands
    if scale_a is None or scale_b is None:
        return half.request_of(a, b, True)
    return scaled.request_of((a, b, scale_a, scale_b), fast)


def fused_request(base: Request | None, fused_op: Callable[[Op], Op | None]) -> Request | None:
    """Return the lookup request for the fused call. `fused_op` maps the base GEMM's op to the fused op.

    None means that only the base GEMM is counted: there is no fused op, or batch invariance must keep that GEMM's order
    of summation.
    """
    if not base or not isinstance(base.weight.op, Op) or state.current().settings.batch_invariant:
        return None
    op = fused_op(base.weight.op)
    return Request(base.weight._replace(op=op), base.m, base.device, base.flaw) if op else None


def base_target(problem: Problem, operands: GemmOperands, dtype: torch.dtype, dependent: bool) -> Target | str:
    """Return the base GEMM's target under the op of the fused `problem`, or why no kernel can run it.

    Its inputs are those of `GemmOperands`.
    """
    (a, b, scale_a, scale_b, bias), base = operands, problem._replace(op=problem.op.dense)
    if scale_a is None or scale_b is None:
        target = half.target_for(base, a, b, bias, True, dependent)
    else:
        target = scaled.target_for(base, (a, b, scale_a, scale_b), bias, dtype, None, dependent)
    if isinstance(target, str):
        return target
    inputs = input_names(dict(zip(("a", "w", "scale_a", "scale_w", "bias"), operands, strict=True)))
    return Target(target.call._replace(op=problem.op), target.operands._replace(inputs=inputs))
