"""`moe`: a whole layer of gated experts. A miss runs the PyTorch fallback in `fallback.py`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuning_tables import Problem, WeightKey
from tuning_tables.ops import shape_fault

from ...backends import ALIGNMENT, Call
from ...backends.families.moe import MoeArgs
from ...runtime.route import Route
from ...runtime.routes import Request, Router, add_router
from ...runtime.state import ROUTERS
from ...runtime.target import Target, target_of
from ...tensors import autocast
from ...tensors.layouts import HALF_OPS, UNREADABLE, dtype_name, signature
from ...tensors.observers import needs_grad
from ..library import TORCH_OPS, define
from .fallback import moe_fallback
from .late_output import CopyingRoute, may_write_early
from .operands import MoeOperands, MoeOptions, experts_of

_ID_TYPES = (torch.int32, torch.uint32, torch.int64)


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
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Compute vLLM's `fused_experts`: for each token of `x` [M, K], the weighted sum of its experts' outputs.

    `w13` is [experts, 2 N, K] with the gate's rows first, and `w2` is [experts, K, N]. An id that names none of these
    experts adds nothing. `out` may be `x`. docs/moe.md gives the formats.
    """
    operands = MoeOperands(x, w13, w2, topk_weights, topk_ids, w13_scale, w2_scale, a1_scale, a2_scale, expert_map, out)
    name = getattr(activation, "value", activation)  # vLLM's is a member of an enumeration
    blocks = None if block_shape is None else tuple(block_shape)
    options = MoeOptions(name, apply_router_weight_on_input, global_num_experts, blocks)
    return _traced(operands, options) if is_dynamo_compiling() else _eager(operands, options)


def try_moe(operands: MoeOperands, options: MoeOptions, factor: float = 1) -> Tensor | None:
    """Count a call, and run it if a row has kernels for it. None means that the caller must run the fallback.

    The result is multiplied by `factor`.
    """
    x, w13, w2, weights, ids, w13_scale, w2_scale, a1_scale, a2_scale, expert_map, out = operands
    try:
        key = (options, *[None if each is None else signature(each) for each in operands])
        router: Router | None = ROUTERS.get(key)
    except UNREADABLE:
        return None
    router = router or add_router(key, _request(operands, options))
    if router.fallback:
        return router.fallback.count()
    route = router.routes.get(()) or _add_route(router, operands, options)
    if not route.launch:
        return route.count()
    if options.weights_on_input:
        x, weights = (x * weights).to(x.dtype).contiguous(), torch.ones_like(weights)
    weights = weights.float() if factor == 1 else weights.float() * factor
    fixed = not router.problem.op.is_blockwise
    return route.run(
        x,
        w13,
        w2=w2,
        topk_weights=weights.contiguous(),
        topk_ids=(ids if ids.dtype in _ID_TYPES else ids.long()).contiguous(),
        expert_map=None if expert_map is None else expert_map.int().contiguous(),
        scale_w=w13_scale,
        scale_w2=w2_scale,
        scale_a=a1_scale if fixed else None,
        scale_a2=a2_scale if fixed else None,
        out=out,
    )


def _add_route(router: Router, operands: MoeOperands, options: MoeOptions) -> Route:
    """Add the route for a new call. It goes through a temporary output if the kernels could write `out` too early."""
    if not (options.writes_out_last and operands.out is not None and may_write_early(router.problem, operands.x)):
        return router.add((), _target(router.problem, operands, options))
    route = router.add((), _target(router.problem, operands._replace(out=None), options))
    if route.launch:
        route = router.routes[()] = CopyingRoute(route)
    return route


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
    op, (_, k, n) = experts.op, experts.w2.shape
    if x.dtype not in HALF_OPS:
        weight = WeightKey(dtype_name(x.dtype), n, k, dims=routing.dims)
        return Request(weight, len(x), x.device, "the tokens are neither bf16 nor fp16")
    flaw = routing.fault or shape_fault(op, n, k)
    if not (experts.w13.is_contiguous() and experts.w2.is_contiguous()):
        flaw = "the weights are not contiguous"
    elif (n | k) * 2 % ALIGNMENT:
        flaw = f"the rows of the weights are not a multiple of {ALIGNMENT} bytes apart"
    problem = Problem(op, len(x), n, k, routing.dims)
    return Request(problem.weight, len(x), x.device, flaw, call=_contiguous_call(problem, operands, options))


def _contiguous_call(problem: Problem, operands: MoeOperands, options: MoeOptions) -> Call:
    """Return the `Call` that these arguments would make if the tokens and the output were contiguous."""
    call = Call.contiguous(problem, half_out=operands.x.dtype == torch.float16)
    args = MoeArgs(experts_of(operands, options).activation, wide_ids=operands.topk_ids.element_size() != 4)
    return call._replace(dependent=options.dependent, family_args=args)


def _target(problem: Problem, operands: MoeOperands, options: MoeOptions) -> Target | str:
    x, scales = operands.x, operands.scales_used_by(problem.op)
    if any(each.dtype != torch.float32 or not each.is_contiguous() for each in scales.values()):
        return "the scales are not contiguous fp32"
    if ("a1_scale" in scales) != ("a2_scale" in scales):
        return "only one of a1_scale and a2_scale is given"
    if options.weights_on_input:
        if problem.routing.top_k > 1:
            return "the router's weights are applied to the input, and top_k is more than 1"
        x = x.contiguous()
    others = [each for each in operands if each is not None]
    as_wide_as_x = problem._replace(n=problem.k)
    target = target_of(as_wide_as_x, x, others, stride_w=problem.k, bias=None, dtype=x.dtype, out=operands.out)
    if isinstance(target, str):
        return target
    call = _contiguous_call(problem, operands, options)
    return target._replace(call=call._replace(stride_a=target.call.stride_a, stride_d=target.call.stride_d))


def _traced(operands: MoeOperands, options: MoeOptions) -> Tensor:
    if needs_grad(*operands):
        return _fallback(operands, options)
    result: Tensor = TORCH_OPS.moe.default(*operands[:-1], *options[:4])
    return result if operands.out is None else operands.out.copy_(result)


def _op(*arguments: Any) -> Tensor:
    *tensors, activation, weights_on_input, global_num_experts, block_shape = arguments
    blocks = None if block_shape is None else tuple(block_shape)
    return _eager(
        MoeOperands(*tensors), MoeOptions(activation, weights_on_input, global_num_experts, blocks)
    ).contiguous()


define(
    "moe(Tensor x, Tensor w13, Tensor w2, Tensor topk_weights, Tensor topk_ids, Tensor? w13_scale, Tensor? w2_scale,"
    " Tensor? a1_scale, Tensor? a2_scale, Tensor? expert_map, str activation, bool weights_on_input,"
    " int global_num_experts, int[]? block_shape) -> Tensor",
    _op,
    lambda x, *_: x.new_empty(x.shape),
)
