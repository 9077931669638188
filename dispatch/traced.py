"""The products as `torch.compile` sees them: opaque ops, so that the row is chosen when the graph runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import autocast, fallback, mx
from .forms import HALF_OPS
from .observers import PLAIN_TYPES

# A plain Library op costs 2 µs a call, and `custom_op` 11.
LIBRARY = torch.library.Library("gemm_dispatch", "FRAGMENT")
_ops = torch.ops.gemm_dispatch


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """The op's inputs keep the strides that they have in eager mode, since torch's scaled product needs that."""
    name = LIBRARY.define(schema, tags=(torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemm_dispatch::{name}", fake, lib=LIBRARY)


def register(
    run_linear: Callable[..., Tensor], run_scaled: Callable[..., Tensor], run_mx: Callable[..., Tensor]
) -> None:
    define(
        "mx_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias) -> Tensor",
        lambda *arguments: run_mx(*arguments).contiguous(),
        lambda x, weight, scales, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
    )
    define(
        "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
        lambda x, weight, bias: run_linear(x, weight, bias).contiguous(),
        lambda x, weight, bias: functional.linear(x, weight, bias).contiguous(),
    )
    define(
        "scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, Tensor? scale_result,"
        " ScalarType? out_dtype, bool use_fast_accum) -> Tensor",
        lambda *arguments: run_scaled(*arguments, None, False),
        lambda a, b, *rest: a.new_empty((a.shape[0], b.shape[1]), dtype=rest[4] or a.dtype),
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, bias = autocast.cast(x, weight, bias)
    tensors = [x, weight] if bias is None else [x, weight, bias]
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    plain = type(weight) in PLAIN_TYPES and not x.is_nested and weight.dtype in HALF_OPS and x.device.type != "meta"
    if needs_grad or not plain or not autocast.agrees(weight):
        return functional.linear(x, weight, bias)
    result: Tensor = _ops.linear.default(x, weight, bias)
    return result


def mx_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return functional.linear(x, mx.dequantize_reference(weight, scales, x.dtype), bias)
    result: Tensor = _ops.mx_linear.default(x, weight, scales, bias)
    return result


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b.t(), None) if b.dim() == 2 else torch.matmul(a, b)


def scaled_mm(*arguments: Any) -> Tensor:
    *inputs, out = arguments
    fallback.check_out(out, inputs[6])
    result: Tensor = _ops.scaled_mm.default(*inputs)
    return result if out is None else out.copy_(result)
