"""Dense GEMMs in bf16 and fp16. `select_linear` runs for every call, so it reads as little of each tensor as it can."""

import math

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear as torch_linear

from tuning_tables import Problem, WeightKey

from ...runtime.launch import UNCOUNTED, Handler
from ...runtime.selection import Request, Selector, add_selector
from ...runtime.state import SELECTORS
from ...runtime.target import Target, target_of
from ...tensors import autocast
from ...tensors.layouts import HALF_OPS, UNREADABLE, dtype_name, signature, weight_flaw
from ...tensors.observers import PLAIN_TYPES, needs_grad
from ..library import TORCH_OPS, define


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear`, with a tuned kernel if a row covers the call."""
    if is_dynamo_compiling():
        return _traced(x, weight, bias)
    outputs = run_linear(x, weight, bias)
    return outputs[0] if outputs else torch_linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Compute `torch.matmul`. Only a call whose `b` is a transposed weight can hit."""
    if is_dynamo_compiling():
        return _traced(a, b.t(), None) if b.dim() == 2 else torch.matmul(a, b)
    outputs = run_linear(a, b, None, True)
    return outputs[0] if outputs else torch.matmul(a, b)


def run_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    transposed: bool = False,
    dependent: bool = False,
    constant: bool = False,
) -> list[Tensor] | None:
    """Apply any autocast, and run the call's handler. None means that the caller must run the fallback."""
    if _is_any_autocast_enabled() and isinstance(x, Tensor) and isinstance(weight, Tensor):
        x, bias = autocast.cast(x, weight, bias)
    return select_linear(x, weight, bias, transposed, dependent, constant).run(x, weight, bias)


def select_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dependent: bool, constant: bool
) -> Handler:
    """Return the handler of a call, which runs on `x`, `weight` and `bias`.

    The result is x . weight^T, or x . weight if `transposed`. `dependent` asks for programmatic dependent launch, and
    `constant` promises that no kernel which may still be running writes the weight.
    """
    try:
        key = (x.shape, weight.shape, weight.stride(), x.dtype, x.device, transposed, constant)
        selector: Selector | None = SELECTORS.get(key)
    except UNREADABLE:
        return UNCOUNTED
    selector = selector or add_selector(key, request_of(x, weight, transposed), constant)
    if selector.fallback:
        return selector.fallback
    if _is_any_autocast_enabled() and not autocast.agrees(x):
        return selector.missed(autocast.OTHER_DTYPE)
    try:
        of_bias = None if bias is None else signature(bias)
        layout = (type(x), x.stride(), type(weight), weight.dtype, weight.get_device(), of_bias, dependent)
    except UNREADABLE:
        return UNCOUNTED
    return selector.handlers.get(layout) or selector.add(
        layout, target_for(selector.problem, x, weight, bias, transposed, dependent)
    )


def request_of(x: Tensor, weight: Tensor, transposed: bool) -> Request | None:
    """Return the lookup request for a call, or None if its shapes do not make a GEMM."""
    if not x.dim() or not weight.dim():
        return None
    op, m, k = HALF_OPS.get(x.dtype) or dtype_name(x.dtype), math.prod(x.shape[:-1]), x.shape[-1]
    if weight.dim() != 2:
        n = weight.shape[-1] if weight.dim() > 2 else 1
        return Request(WeightKey(op, n, k), m, x.device, "the weight is not a matrix")
    weight = weight.detach().t() if transposed else weight
    n, weight_k = weight.shape
    return Request(WeightKey(op, n, k), m, x.device, weight_flaw(weight)) if weight_k == k else None


def target_for(
    problem: Problem, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dependent: bool
) -> Target | str:
    """Return the launch target for these tensors, or why no kernel can run them."""
    if weight.dtype != x.dtype:
        return "the operands' dtypes differ"
    tensors, stride_w = {"a": x, "w": weight, "bias": bias}, weight.stride(int(transposed))
    return target_of(problem, tensors, stride_w=stride_w, dtype=x.dtype, dependent=dependent)


def _traced(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Put our custom op in a compiled graph, or torch's own op where ours could not replace it."""
    x, bias = autocast.cast(x, weight, bias)
    plain = type(weight) in PLAIN_TYPES and not x.is_nested and weight.dtype in HALF_OPS and x.device.type != "meta"
    if needs_grad(x, weight, bias) or not plain or not autocast.agrees(weight):
        return torch_linear(x, weight, bias)
    result: Tensor = TORCH_OPS.linear.default(x, weight, bias)
    return result


define(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda x, weight, bias: linear(x, weight, bias).contiguous(),
    lambda x, weight, bias: torch_linear(x, weight, bias).contiguous(),
)
