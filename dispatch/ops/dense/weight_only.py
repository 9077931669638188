"""GEMMs of 16-bit activations with a weight-only format, such as MXFP4. A miss dequantises and calls torch."""

import math

from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear as torch_linear

from tuning_tables import Op, Problem, WeightKey

from ...backends import ScaleStrides
from ...formats.base import weight_only_format
from ...formats.mx import quantize as mx
from ...runtime.launch import UNCOUNTED, Handler
from ...runtime.selection import Request, Selector, add_selector
from ...runtime.state import SELECTORS
from ...runtime.target import Target, target_of
from ...tensors import autocast
from ...tensors.layouts import UNREADABLE, signature, weight_flaw
from ...tensors.observers import needs_grad
from ..library import TORCH_OPS, define


def mx_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `linear` for a weight and its scales from `dispatch.mx.quantize`. Only bf16 input can hit."""
    if is_dynamo_compiling():
        if needs_grad(x, bias):
            return torch_linear(x, mx.dequantize_reference(weight, scales, x.dtype), bias)
        traced: Tensor = TORCH_OPS.mx_linear.default(x, weight, scales, bias)
        return traced
    op = mx.OPS_BY_DTYPE.get(weight.dtype)
    outputs = op and _select(op, x, weight, scales, bias).run(x, weight, scales, bias)
    return outputs[0] if outputs else torch_linear(x, mx.dequantize(weight, scales, x.dtype), bias)


def weight_only_linear(op: Op, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `linear` for a weight in any registered weight-only format, which `op` names."""
    outputs = _select(op, x, weight, scales, bias).run(x, weight, scales, bias)
    return outputs[0] if outputs else torch_linear(x, weight_only_format(op).dequantize(weight, scales, x.dtype), bias)


def _select(op: Op, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Handler:
    """Return the handler of a call, which runs on the same tensors."""
    try:
        key = (op, x.shape, x.dtype, x.device, weight.shape, weight.stride(), weight.dtype, scales.shape)
        selector: Selector | None = SELECTORS.get(key)
        layout = (
            type(x), x.stride(), type(weight), weight.device, None if bias is None else signature(bias),
            type(scales), scales.stride(), scales.dtype, scales.device,
        )  # fmt: skip
    except UNREADABLE:
        return UNCOUNTED
    selector = selector or add_selector(key, _request(op, x, weight, scales))
    if selector.fallback:
        return selector.fallback
    if _is_any_autocast_enabled() and not autocast.agrees(x):
        return selector.missed(autocast.OTHER_DTYPE)
    handler = selector.handlers.get(layout) or selector.add(layout, _target(selector.problem, x, weight, scales, bias))
    if handler.launch and scales.data_ptr() % 4:
        return selector.missed("the scales do not start on a multiple of 4 bytes")
    return handler


def _request(op: Op, x: Tensor, weight: Tensor, scales: Tensor) -> Request | None:
    weight_format = weight_only_format(op)
    key = WeightKey(op, *weight_format.shape_of(weight, scales))
    if not x.dim() or x.shape[-1] != key.k:
        return None
    wrong_input = f"the input is not {op.weight_format.input.name.lower()}"
    flaw = weight_flaw(weight) if x.dtype == weight_format.input_dtype else wrong_input
    return Request(key, math.prod(x.shape[:-1]), x.device, flaw)


def _target(problem: Problem, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Target | str:
    weight_only_format(problem.op).shape_of(weight, scales)  # the selector's key lacks the dtype of the scales
    if scales.stride(1) != 1:
        return "the rows of scales are not contiguous"
    stride_w = weight.stride(0) * weight.element_size() * 8 // problem.op.weight_format.weight.bits
    strides = ScaleStrides(w=scales.stride(0) * scales.element_size())
    tensors = {"a": x, "w": weight, "scale_w": scales, "bias": bias}
    return target_of(problem, tensors, stride_w=stride_w, dtype=x.dtype, scale_strides=strides)


define(
    "mx_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias) -> Tensor",
    lambda *arguments: mx_linear(*arguments).contiguous(),
    lambda x, weight, scales, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
)
