"""The product inside a gated or a LoRA call, in 16 bits or FP8."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuning_tables import Problem
from tuning_tables.ops import product_op

from ..runtime.routes import Request
from ..tensors.layouts import Target
from . import dense, scaled


class Operands(NamedTuple):
    """As `scaled_mm` takes them: `b` is the transposed weight. 16-bit operands have no scales."""

    a: Tensor
    b: Tensor
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    bias: Tensor | None = None


def base_product(
    operands: Operands, dtype: torch.dtype, fast: bool, dependent: bool = False, constant: bool = False
) -> Tensor:
    """On its own, by the rows that it has."""
    a, b, scale_a, scale_b, bias = operands
    if scale_a is None or scale_b is None:
        if is_dynamo_compiling():
            return dense.linear(a, b.t(), bias)
        out = dense.try_linear(a, b.t(), bias, False, dependent, constant)
        return torch.nn.functional.linear(a, b.t(), bias) if out is None else out
    if is_dynamo_compiling():
        return scaled.scaled_mm(a, b, scale_a, scale_b, bias, None, dtype, fast)
    return scaled.scaled_product((a, b, scale_a, scale_b), bias, dtype, fast, dependent, constant)


def base_request(operands: Operands, fast: bool) -> Request | None:
    a, b, scale_a, scale_b, _ = operands
    if scale_a is None or scale_b is None:
        return dense.request_of(a, b, True)
    return scaled.request_of((a, b, scale_a, scale_b), fast)


def base_target(problem: Problem, operands: Operands, dtype: torch.dtype, dependent: bool) -> Target | str:
    """`problem` is that of the whole call. The target has its dimensions, and the op of the product alone."""
    (a, b, scale_a, scale_b, bias), plain = operands, problem._replace(op=product_op(problem.op))
    if scale_a is None or scale_b is None:
        return dense.target_for(plain, a, b, bias, True, dependent)
    return scaled.target_for(plain, (a, b, scale_a, scale_b), bias, dtype, None, dependent)
