"""The public products. These run for every call, so they read as little of each tensor as they can."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear as torch_linear

from . import autocast, fallback, forms, mx, traced
from .backends import ALIGNMENT
from .errors import CudaError
from .observers import is_observed
from .routes import Route, Slot, add_slot
from .runtime import SLOTS

_UNREADABLE = (AttributeError, RuntimeError, TypeError)
"""Raised on reading what is not a plain strided tensor. Torch then runs the call, or says what is wrong."""

# These are what torch.compile's own generated code calls, and each is several µs faster than its public form.
_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
_current_card = getattr(torch._C, "_cuda_getDevice", lambda: 0)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    if is_dynamo_compiling():
        return traced.linear(x, weight, bias)
    out = _half_product(x, weight, bias, False)
    return torch_linear(x, weight, bias) if out is None else out


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `torch.matmul`. It can hit where `b` is a transposed weight."""
    if is_dynamo_compiling():
        return traced.matmul(a, b)
    out = _half_product(a, b, None, True)
    return torch.matmul(a, b) if out is None else out


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = torch.bfloat16,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """As `torch._scaled_mm`, where `b` is `weight.t()`, but with bf16 output by default.

    Row-wise scales may also be flat, or a single number on one side. Block scales may have either memory layout.
    """
    if is_dynamo_compiling():
        return traced.scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum, out)
    slot, result = try_scaled(a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum, out, False)
    if result is not None:
        return result
    if out is None and not (slot and slot.adapted_op):
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum)
    return _to_torch(slot, (a, b, scale_a, scale_b), bias, scale_result, out_dtype, use_fast_accum, out)


def mx_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`, for a weight and its scales as `dispatch.mx.quantize` gives them. Only bf16 input can hit."""
    if is_dynamo_compiling():
        return traced.mx_linear(x, weight, scales, bias)
    key = (x.shape, x.dtype, x.device, weight.shape, weight.stride(), weight.dtype, scales.shape)
    try:
        known: Slot | None = SLOTS.get(key)
    except _UNREADABLE:
        return torch_linear(x, mx.dequantize(weight, scales, x.dtype), bias)
    slot = known or add_slot(key, forms.mx_subject(x, weight, scales))
    out = None
    if route := slot.only:
        route.note()
    else:
        details = (type(x), x.stride(), weight.device, _signature(scales), None if bias is None else _signature(bias))
        route = slot.routes.get(details) or slot.route(details, forms.mx_target(slot.subject, x, weight, scales, bias))
        if scales.data_ptr() % 4:
            route = slot.missed("the scales do not start on a multiple of 4 bytes")
        out = _run(slot, route, details, x, weight, scales, scales, bias, None)
    return torch_linear(x, mx.dequantize(weight, scales, x.dtype), bias) if out is None else out


def scaled_product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    scale_result: Tensor | None,
    dtype: torch.dtype | None,
    fast: bool,
    out: Tensor | None,
    dependent: bool,
) -> Tensor:
    """`dependent` says that the kernel just before is one of ours."""
    slot, result = try_scaled(a, b, scale_a, scale_b, bias, scale_result, dtype, fast, out, dependent)
    return _to_torch(slot, (a, b, scale_a, scale_b), bias, scale_result, dtype, fast, out) if result is None else result


def _to_torch(
    slot: Slot | None,
    operands: tuple[Tensor, Tensor, Tensor, Tensor],
    bias: Tensor | None,
    scale_result: Tensor | None,
    dtype: torch.dtype | None,
    fast: bool,
    out: Tensor | None,
) -> Tensor:
    if slot and slot.adapted_op:
        return fallback.adapted_scaled_mm(slot.adapted_op, operands, bias, scale_result, dtype, fast, out)
    return torch._scaled_mm(*operands, bias, scale_result, dtype, fast, out=out)


def try_scaled(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    scale_result: Tensor | None,
    dtype: torch.dtype | None,
    fast: bool,
    out: Tensor | None,
    dependent: bool,
) -> tuple[Slot | None, Tensor | None]:
    """Count the call, and run it if it is for a kernel of ours. No result means that the caller must."""
    try:
        key = (a.shape, b.shape, b.stride(), scale_a.shape, scale_b.shape, a.dtype, a.device, fast)
        slot: Slot | None = SLOTS.get(key)
    except _UNREADABLE:
        return None, None
    if slot is None:
        subject = forms.scaled_subject(a, b, scale_a, scale_b, fast)
        adapted = subject.op if subject and fallback.needs_adapting(subject.op, a, b, scale_a, scale_b) else None
        slot = add_slot(key, subject, adapted)
    if route := slot.only:
        route.note()
        return slot, None
    try:
        details = (
            type(a), a.stride(), type(b), b.dtype, b.get_device(), dtype, dependent, scale_result is None,
            type(scale_a), scale_a.dtype, scale_a.get_device(), scale_a.stride(),
            type(scale_b), scale_b.dtype, scale_b.get_device(), scale_b.stride(),
            None if bias is None else _signature(bias),
            None if out is None else _signature(out),
        )  # fmt: skip
    except _UNREADABLE:
        return slot, None
    if (route := slot.routes.get(details)) is None:
        target = forms.scaled_target(slot.subject, (a, b, scale_a, scale_b), bias, dtype, out, dependent)
        route = slot.route(details, target if scale_result is None else "the result is scaled")
    return slot, _run(slot, route, details, a, b, scale_a, scale_b, bias, out)


def _half_product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
    if _is_any_autocast_enabled() and isinstance(x, Tensor) and isinstance(weight, Tensor):
        x, bias = autocast.cast(x, weight, bias)
    try:
        key = (x.shape, weight.shape, weight.stride(), x.dtype, x.device, transposed)
        slot: Slot | None = SLOTS.get(key)
    except _UNREADABLE:
        return None
    if slot is None:
        slot = add_slot(key, forms.half_subject(x, weight, transposed))
    if route := slot.only:
        route.note()
        return None
    if _is_any_autocast_enabled() and not autocast.agrees(x):
        slot.missed("autocast wants another dtype").note()
        return None
    try:
        details = (
            type(x),
            x.stride(),
            type(weight),
            weight.dtype,
            weight.device,
            None if bias is None else _signature(bias),
        )
    except _UNREADABLE:
        return None
    if (route := slot.routes.get(details)) is None:
        route = slot.route(details, forms.half_target(slot.subject, x, weight, bias, transposed))
    return _run(slot, route, details, x, weight, None, None, bias, None)


def _signature(tensor: Tensor) -> Hashable:
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _run(
    slot: Slot,
    route: Route,
    details: Hashable,
    a: Tensor,
    w: Tensor,
    scale_a: Tensor | None,
    scale_w: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
) -> Tensor | None:
    if (launch := route.launch) is None:
        route.note()
        return None
    if _current_card() != route.index:
        with torch.cuda.device(route.index):
            return _run(slot, route, details, a, w, scale_a, scale_w, bias, out)
    if is_observed(a, w, bias):
        slot.missed("autograd or a tracer must see the call").note()
        return None
    _, shape, strides, dtype = route.target
    result: Tensor = _empty(shape, strides, dtype) if out is None else out
    at_a, at_w, at_d = a.data_ptr(), w.data_ptr(), result.data_ptr()
    if (at_a | at_w | at_d) % ALIGNMENT:
        slot.missed(f"an operand does not start on a multiple of {ALIGNMENT} bytes").note()
        return None
    at_bias = 0 if bias is None else bias.data_ptr()
    try:
        if scale_a is None or scale_w is None:
            launch(at_a, at_w, at_d, 0, 0, at_bias, _raw_stream(route.index))
        else:
            launch(at_a, at_w, at_d, scale_a.data_ptr(), scale_w.data_ptr(), at_bias, _raw_stream(route.index))
    except CudaError as error:
        slot.give_up(details, error).note()
        return None
    if out is not None:
        torch.autograd.graph.increment_version(out)
    route.note()
    return result


traced.register(linear, scaled_product, mx_linear)
