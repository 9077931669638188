"""GEMMs of 16-bit activations with an int4 weight. A miss dequantises and calls torch."""

import math

from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear as torch_linear

from tuning_tables import Problem

from ...formats.int4.orders import USUAL_ORDERS, Int4Orders
from ...formats.int4.packing import Int4Weight, check_weight
from ...formats.int4.quantize import dequantize, dequantize_reference
from ...runtime.launch import UNCOUNTED, Handler
from ...runtime.selection import Request, Selector, add_selector
from ...runtime.state import SELECTORS
from ...runtime.target import Target, target_of
from ...tensors import autocast
from ...tensors.layouts import UNREADABLE, dtype_name, signature
from ...tensors.observers import needs_grad
from ..library import TORCH_OPS, define


def int4_linear(x: Tensor, weight: Int4Weight, bias: Tensor | None = None) -> Tensor:
    """Compute `linear` for a weight from `dispatch.int4`. Only input of the weight's `dtype` can hit."""
    if is_dynamo_compiling():
        check_weight(weight)
        if needs_grad(x, bias) or not autocast.agrees(x):
            return torch_linear(x, dequantize_reference(weight, x.dtype), bias)
        traced: Tensor = TORCH_OPS.int4_linear.default(x, *weight, bias)
        return traced
    return int4_gemm(x, weight, bias)


def int4_gemm(
    x: Tensor, weight: Int4Weight, bias: Tensor | None, dependent: bool = False, constant: bool = False
) -> Tensor:
    """Run `int4_linear` eagerly. `dependent` and `constant` are those of `select_linear`."""
    handler = select_int4_linear(x, weight, bias, dependent, constant)
    outputs = handler is not UNCOUNTED and handler.run(x, *weight, bias)
    return outputs[0] if outputs else torch_linear(x, dequantize(weight, x.dtype), bias)


def select_int4_linear(
    x: Tensor, weight: Int4Weight, bias: Tensor | None, dependent: bool = False, constant: bool = False
) -> Handler:
    """Return the handler of a call, which runs on `x`, the weight's codes, scales and offsets, and `bias`."""
    return _select(x, weight, bias, dependent, constant)[1]


def select_int4_for_engine(
    x: Tensor, weight: Int4Weight, bias: Tensor | None, chained: bool, orders: Int4Orders
) -> tuple[Handler, bool]:
    """Return the handler of an engine's call, and whether its row says that torch beat the engine's kernel."""
    selector, handler = _select(x, weight, bias, chained, chained, orders)
    return handler, bool(selector and selector.torch_wins)


def _select(
    x: Tensor,
    weight: Int4Weight,
    bias: Tensor | None,
    dependent: bool,
    constant: bool,
    orders: Int4Orders = USUAL_ORDERS,
) -> tuple[Selector | None, Handler]:
    try:
        of_offsets = None if weight.offsets is None else signature(weight.offsets)
        of_weight = (signature(weight.codes), signature(weight.scales), of_offsets)
        selector: Selector | None = SELECTORS.get(key := (Int4Weight, x.shape, x.dtype, x.device, of_weight, constant))
        layout = (type(x), x.stride(), None if bias is None else signature(bias), dependent, orders)
    except UNREADABLE:
        return None, UNCOUNTED
    selector = selector or add_selector(key, request_of(x, weight), constant)
    if selector.fallback:
        return selector, selector.fallback
    if _is_any_autocast_enabled() and not autocast.agrees(x):
        return selector, selector.missed(autocast.OTHER_DTYPE)
    return selector, selector.handlers.get(layout) or selector.add(
        layout, target_for(selector.problem, x, weight, bias, dependent, orders)
    )


def request_of(x: Tensor, weight: Int4Weight) -> Request | None:
    """Return the lookup request for a call, or None if its shapes do not make a GEMM."""
    check_weight(weight)
    if not x.dim() or x.shape[-1] != weight.k:
        return None
    flaw = None if x.dtype == weight.dtype else f"the input is not {dtype_name(weight.dtype)}, as the scales are"
    return Request(weight.key, math.prod(x.shape[:-1]), x.device, flaw)


def target_for(
    problem: Problem, x: Tensor, weight: Int4Weight, bias: Tensor | None, dependent: bool, orders: Int4Orders
) -> Target | str:
    """Return the launch target for these tensors, or why no kernel can run them."""
    if not all(each is None or each.is_contiguous() for each in weight):
        return "the weight's codes, scales or offsets are not contiguous"
    of_groups = {"scale_w": weight.scales, "offset_w": weight.offsets}
    tensors = {"a": x, "w": weight.codes, **of_groups, "bias": bias}
    target = target_of(
        problem, tensors, stride_w=problem.k, dtype=x.dtype, dependent=dependent, also_aligned=tuple(of_groups)
    )
    if isinstance(target, str):
        return target
    return target._replace(call=target.call._replace(group_size=weight.group_size, orders=orders))


define(
    "int4_linear(Tensor x, Tensor codes, Tensor scales, Tensor? offsets, Tensor? bias) -> Tensor",
    lambda x, codes, scales, offsets, bias: int4_linear(x, Int4Weight(codes, scales, offsets), bias).contiguous(),
    lambda x, codes, scales, offsets, bias: x.new_empty((*x.shape[:-1], scales.shape[1])),
)
