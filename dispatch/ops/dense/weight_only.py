"""Products of 16-bit activations with MXFP8 or MXFP4 weights. A miss dequantises the weight and calls torch."""

import math

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear as torch_linear

from tuning_tables import Problem, WeightKey

from ...formats.mx.quantize import dequantize, dequantize_reference, format_of
from ...runtime.routes import Request, Router, add_router
from ...runtime.state import ROUTERS
from ...tensors import autocast
from ...tensors.layouts import UNREADABLE, Target, signature, target_of, weight_flaw
from ...tensors.observers import needs_grad
from ..library import TORCH_OPS, define


def mx_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`, for a weight and its scales as `dispatch.mx.quantize` gives them. Only bf16 input can hit."""
    if is_dynamo_compiling():
        return _traced(x, weight, scales, bias)
    out = _try(x, weight, scales, bias)
    return torch_linear(x, dequantize(weight, scales, x.dtype), bias) if out is None else out


def _try(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor | None:
    try:
        key = (x.shape, x.dtype, x.device, weight.shape, weight.stride(), weight.dtype, scales.shape)
        router: Router | None = ROUTERS.get(key)
        of_bias = None if bias is None else signature(bias)
        layout = (type(x), x.stride(), type(weight), weight.device, signature(scales), of_bias)
    except UNREADABLE:
        return None
    router = router or add_router(key, _request(x, weight, scales))
    if router.fallback:
        return router.fallback.count()
    if _is_any_autocast_enabled() and not autocast.agrees(x):
        return router.missed(autocast.OTHER_DTYPE).count()
    route = router.routes.get(layout) or router.add(layout, _target(router.problem, x, weight, scales, bias))
    if route.launch and scales.data_ptr() % 4:
        return router.missed("the scales do not start on a multiple of 4 bytes").count()
    return route.run(x, weight, bias=bias, scale_w=scales)


def _request(x: Tensor, weight: Tensor, scales: Tensor) -> Request | None:
    key = WeightKey(*format_of(weight, scales))
    if not x.dim() or x.shape[-1] != key.k:
        return None
    flaw = weight_flaw(weight) if x.dtype == torch.bfloat16 else "the input is not bf16"
    return Request(key, math.prod(x.shape[:-1]), x.device, flaw)


def _target(problem: Problem, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Target | str:
    format_of(weight, scales)  # which refuses scales of another dtype
    if scales.stride(1) != 1:
        return "the rows of scales are not contiguous"
    stride_w = weight.stride(0) * 8 // problem.op.weight_format.weight.bits
    steps = {"stride_w": stride_w, "scale_w_step": scales.stride(0)}
    return target_of(problem, x, [weight, scales], bias=bias, dtype=x.dtype, out=None, **steps)


def _traced(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    if needs_grad(x, bias):
        return torch_linear(x, dequantize_reference(weight, scales, x.dtype), bias)
    result: Tensor = TORCH_OPS.mx_linear.default(x, weight, scales, bias)
    return result


define(
    "mx_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias) -> Tensor",
    lambda *arguments: mx_linear(*arguments).contiguous(),
    lambda x, weight, scales, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
)
