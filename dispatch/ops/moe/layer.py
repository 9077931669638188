"""`moe`: a whole layer of gated experts. A miss runs the PyTorch fallback in `fallback.py`."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuning_tables import Problem, WeightKey
from tuning_tables.ops import shape_fault

from ...backends import Call
from ...cuda import ALIGNMENT
from ...runtime.selection import Request, Selector, add_selector
from ...runtime.state import SELECTORS
from ...runtime.target import Target, target_of
from ...tensors import autocast
from ...tensors.layouts import HALF_OPS, UNREADABLE, dtype_name, signature
from ...tensors.observers import needs_grad
from ..library import TORCH_OPS, define
from .fallback import moe_fallback
from .operands import MoeOperands, MoeOptions, experts_of

Route = Callable[[], tuple[Tensor, Tensor]]
"""Returns the top-k weights and ids, with the shapes and dtypes of those in the operands."""

_ID_TYPES = (torch.int32, torch.uint32, torch.int64)
_LAUNCH_NAMES = ("a", "w", "w2", "topk_weights", "topk_ids", "scale_w", "scale_w2", "scale_a", "scale_a2", "expert_map")
"""What a launch calls the fields of `MoeOperands` before `out`."""
_EXTRAS_AT: Final = 11
"""Where the fields of `MoeOperands` after `out` start: the biases and the zero points."""


def moe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    w13_zero_points: Tensor | None = None,
    w2_zero_points: Tensor | None = None,
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Compute vLLM's `fused_experts`: for each token of `x` [M, K], the weighted sum of its experts' outputs.

    `w13` is [experts, 2 N, K] with the gate's rows first, and `w2` is [experts, K, N]. An id that names none of these
    experts adds nothing. `out` may be `x`. docs/moe.md gives the formats, and the layouts of 4-bit weights.
    """
    scales = (w13_scale, w2_scale, a1_scale, a2_scale)
    extras = (w13_bias, w2_bias, w13_zero_points, w2_zero_points)
    operands = MoeOperands(x, w13, w2, topk_weights, topk_ids, *scales, expert_map, out, *extras)
    name = getattr(activation, "value", activation)  # vLLM's is a member of an enumeration
    blocks = None if block_shape is None else tuple(block_shape)
    options = MoeOptions(name, apply_router_weight_on_input, global_num_experts, blocks)
    return _traced(operands, options) if is_dynamo_compiling() else _eager(operands, options)


def try_moe(operands: MoeOperands, options: MoeOptions, factor: float = 1, route: Route | None = None) -> Tensor | None:
    """Count a call, and run it if a row has kernels for it. None means that the caller must run the fallback.

    The result is multiplied by `factor`. Any `route` is called only before a launch, and replaces the routing.
    """
    x, w13, w2, weights, ids, *scales, expert_map, out = operands[:_EXTRAS_AT]
    try:
        key = (options, *[None if each is None else signature(each) for each in operands])
        selector: Selector | None = SELECTORS.get(key)
    except UNREADABLE:
        return None
    selector = selector or add_selector(key, _request(operands, options))
    handler = selector.fallback or selector.handlers.get(()) or selector.add((), _target(selector, operands, options))
    if not handler.launch:
        handler.count()
        return None
    if route:
        weights, ids = route()
    if options.weights_on_input:
        x, weights = (x * weights).to(x.dtype).contiguous(), torch.ones_like(weights)
    weights = (weights.float() if factor == 1 else weights.float() * factor).contiguous()
    ids = (ids if ids.dtype in _ID_TYPES else ids.long()).contiguous()
    expert_map = None if expert_map is None else expert_map.int().contiguous()
    if not (outputs := handler.run(x, w13, w2, weights, ids, *scales, expert_map, out, *operands[_EXTRAS_AT:])):
        return None
    return outputs[0] if out is None or outputs[0] is out else out.copy_(outputs[0])


def _eager(operands: MoeOperands, options: MoeOptions) -> Tensor:
    result = try_moe(operands, options)
    return _fallback(operands, options) if result is None else result


def _fallback(operands: MoeOperands, options: MoeOptions) -> Tensor:
    experts, x, out = experts_of(operands, options), operands.x, operands.out
    with autocast.disabled(x.device):
        result = moe_fallback(x, experts, operands.topk_weights, operands.topk_ids, options.weights_on_input)
    return result if out is None else out.copy_(result)


def _request(operands: MoeOperands, options: MoeOptions) -> Request | None:
    """Return the lookup request for a call, or None if no token has an expert."""
    experts, x, routing = experts_of(operands, options), operands.x, operands.routing
    if not routing.top_k:
        return None
    op, (_, k, n) = experts.op, experts.sizes
    if x.dtype not in HALF_OPS:
        weight = WeightKey(dtype_name(x.dtype), n, k, dims=routing.dims)
        return Request(weight, len(x), x.device, "the tokens are neither bf16 nor fp16")
    flaw = routing.fault or shape_fault(op, n, k)
    if not (experts.is_contiguous or experts.has_padded_swizzle):
        flaw = "the weights are not contiguous"
    elif op.is_mx and x.dtype != torch.bfloat16:
        flaw = "MXFP4's kernels take only bf16 tokens"
    elif op.is_int4 and x.dtype != experts.int4_weights[0].scales.dtype:
        flaw = "the tokens do not have the dtype of the int4 weights' scales"
    elif (n | k) * 2 % ALIGNMENT:
        flaw = f"the rows of the weights are not a multiple of {ALIGNMENT} bytes apart"
    problem = Problem(op, len(x), n, k, routing.dims_with(experts.grouping))
    return Request(problem.weight, len(x), x.device, flaw, call=_contiguous_call(problem, operands, options))


def _contiguous_call(problem: Problem, operands: MoeOperands, options: MoeOptions) -> Call:
    """Return the `Call` that these arguments would make if the tokens and the output were contiguous."""
    call = Call.contiguous(problem, half_out=operands.x.dtype == torch.float16)
    args = options.family_args(experts_of(operands, options), wide_ids=operands.topk_ids.element_size() != 4)
    return call._replace(dependent=options.dependent, family_args=args)


def _target(selector: Selector, operands: MoeOperands, options: MoeOptions) -> Target | str:
    """Return the target of a call. It has an output of its own, to copy to `out`, if `out` could be written too early.

    SGLang's `out` is the layer's input, which a shared expert may be reading on another stream. A config with
    `fuse_sum` writes the result from its routing kernel and its second GEMM, and all others from their last kernel.
    """
    problem, x = selector.problem, operands.x
    scales = operands.scales_used_by(problem.op)
    biases = {"bias_w": operands.w13_bias, "bias_w2": operands.w2_bias}
    zero_points = {"zero_points_w": operands.w13_zero_points, "zero_points_w2": operands.w2_zero_points}
    kind, factors = ("biases", biases) if problem.op.is_weight_only else ("scales", scales)
    dtype, name = (torch.bfloat16, "bf16") if problem.op.has_tiled_experts else (torch.float32, "fp32")
    if any(each is not None and (each.dtype != dtype or not each.is_contiguous()) for each in factors.values()):
        return f"the {kind} are not contiguous {name}"
    if not all(each.is_contiguous() for each in scales.values()):
        return "the scales are not contiguous"
    if not all(each is None or each.is_contiguous() for each in zero_points.values()):
        return "the zero points are not contiguous"
    if ("a1_scale" in scales) != ("a2_scale" in scales):
        return "only one of a1_scale and a2_scale is given"
    if options.weights_on_input:
        if problem.routing.top_k > 1:
            return "the router's weights are applied to the input, and top_k is more than 1"
        x = x.contiguous()
    tensors = dict(zip(_LAUNCH_NAMES, operands, strict=False))
    tensors |= {"a": x, "scale_a": scales.get("a1_scale"), "scale_a2": scales.get("a2_scale")}
    tensors["d"] = None if options.writes_out_last and selector.may_write_output_early else operands.out
    as_wide_as_x = problem._replace(n=problem.k)
    by_tma = ("w2", "scale_w", "scale_w2", *zero_points) if problem.op.is_weight_only else ("w2",)
    tensors |= biases | zero_points
    target = target_of(as_wide_as_x, tensors, stride_w=problem.k, dtype=x.dtype, also_aligned=by_tma)
    if isinstance(target, str):
        return target
    call = _contiguous_call(problem, operands, options)
    return target._replace(call=call._replace(stride_a=target.call.stride_a, stride_d=target.call.stride_d))


def _traced(operands: MoeOperands, options: MoeOptions) -> Tensor:
    if needs_grad(*operands):
        return _fallback(operands, options)
    *tensors, out = operands[:_EXTRAS_AT]
    result: Tensor = TORCH_OPS.moe.default(*tensors, *options[:4], *operands[_EXTRAS_AT:])
    return result if out is None else out.copy_(result)


def _op(*arguments: Any) -> Tensor:
    count = len(_LAUNCH_NAMES)
    activation, weights_on_input, global_num_experts, block_shape, *extras = arguments[count:]
    blocks = None if block_shape is None else tuple(block_shape)
    options = MoeOptions(activation, weights_on_input, global_num_experts, blocks)
    tensors: tuple[Any, ...] = (*arguments[:count], None, *extras)  # with no `out`
    return _eager(MoeOperands(*tensors), options).contiguous()


define(
    "moe(Tensor x, Tensor w13, Tensor w2, Tensor topk_weights, Tensor topk_ids, Tensor? w13_scale, Tensor? w2_scale,"
    " Tensor? a1_scale, Tensor? a2_scale, Tensor? expert_map, str activation, bool weights_on_input,"
    " int global_num_experts, int[]? block_shape, Tensor? w13_bias=None, Tensor? w2_bias=None,"
    " Tensor? w13_zero_points=None, Tensor? w2_zero_points=None) -> Tensor",
    _op,
    lambda x, *_: x.new_empty(x.shape),
)
