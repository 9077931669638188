"""Serving gpt-oss's MXFP4 experts in SGLang 0.5, on the weights as it swizzles them for OpenAI's Triton kernels.

For those kernels the block's `TopK` sorts the tokens, in several launches whose result ours cannot use. So we put that
off until the layer has missed, and a hit runs SGLang's plain top-k kernel instead.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization import mxfp4
from sglang.srt.runtime_context import get_lora
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuning_tables.rivals import Rival

from ...ops.moe.fallback import CLAMPED_SWIGLU, SWIGLU_ALPHA, SWIGLU_LIMIT
from ...ops.moe.operands import MoeOperands, MoeOptions
from ..experts import NOT_GPT_OSS, UNCOMBINED, plan_experts, try_experts
from ..layer_plans import LayerPlan
from ..swizzled_experts import OTHER_SWIZZLE, stored_bytes, stored_elements, swizzles_as_we_do
from ..worker import WORKER, LayerKey
from .experts_swizzled_kernel import choose_experts

_BLOCK_CLASS = "GptOssSparseMoeBlock"
"""It does nothing with its top-k but pass it to its experts."""
_OPTIONS = MoeOptions(CLAMPED_SWIGLU)
_WARPS = 8
"""The number of warps that SGLang swizzles the scales for."""


class _Unrouted(NamedTuple):
    """What a served block's `TopK` returns."""

    router_logits: Tensor
    route: Callable[[], Any]
    """Returns what that `TopK` would have."""


def plan_layer(layer: Any, block: Any) -> LayerPlan:
    """Return the plan for a layer that runs OpenAI's Triton kernels. `block` is the module that holds it."""
    method, config = layer.quant_method, layer.moe_runner_config
    if type(method) is not mxfp4.Mxfp4MoEMethod or type(block).__name__ != _BLOCK_CLASS:
        return "it runs OpenAI's Triton kernels, and is not gpt-oss's layer in MXFP4"
    if (config.activation, config.gemm1_alpha, config.gemm1_clamp_limit) != ("silu", SWIGLU_ALPHA, SWIGLU_LIMIT):
        return NOT_GPT_OSS
    if config.no_combine:
        return UNCOMBINED
    if config.apply_router_weight_on_input:
        return "its router weights apply to the input, which OpenAI's kernels do in their own way"
    if get_lora().enable_lora:
        return "LoRA is enabled"
    if not _has_our_layout():
        return OTHER_SWIZZLE
    weights, attach = weights_of(method, layer), partial(_attach, layer, block.topk)
    return plan_experts(weights, config.params_dtype, config.top_k, _OPTIONS, attach, (Rival("sglang/triton"),))


@cache
def _has_our_layout() -> bool:
    return swizzles_as_we_do(partial(mxfp4._swizzle_mxfp4, num_warps=_WARPS))


def weights_of(method: Any, layer: Any) -> dict[str, Any]:
    """Return a layer's tensors, by their names in `MoeOperands`. Each call reads them, since reloads move them."""
    found = {}
    for gemm in ("w13", "w2"):
        precision = getattr(method, f"{gemm}_precision_config")
        found[gemm] = stored_elements(getattr(method, f"{gemm}_weight_triton_tensor"))
        found[f"{gemm}_scale"] = stored_bytes(getattr(precision, "b_mx_scale", None) or precision.weight_scale)
        found[f"{gemm}_bias"] = getattr(layer, f"{gemm}_weight_bias")
    return found


def _attach(layer: Any, router: Any, key: LayerKey) -> None:
    layer.quant_method.apply = partial(_apply, key, router)
    router.forward = partial(_put_off_routing, router)


def _put_off_routing(router: Any, hidden_states: Tensor, router_logits: Tensor, **options: Any) -> Any:
    """Our `forward` for a served block's `TopK`."""
    route = partial(type(router).forward, router, hidden_states, router_logits, **options)
    return route() if options or is_dynamo_compiling() or not len(hidden_states) else _Unrouted(router_logits, route)


def _apply(key: LayerKey, router: Any, layer: Any, dispatch_output: Any) -> Any:
    """Our `apply` for a served layer's quantisation method."""
    x, routing, config = dispatch_output.hidden_states, dispatch_output.topk_output, layer.moe_runner_config
    if isinstance(routing, _Unrouted):
        weights, ids = (x.new_empty(len(x), config.top_k, dtype=each) for each in (torch.float32, torch.int32))
        operands = MoeOperands(x, topk_weights=weights, topk_ids=ids, **weights_of(layer.quant_method, layer))
        factor = 1 if config.routed_scaling_factor is None else config.routed_scaling_factor
        route = partial(choose_experts, routing.router_logits, config.top_k, renormalize=router.topk_config.renormalize)
        if (out := try_experts(key, operands, _OPTIONS, factor, route)) is not None:
            return StandardCombineInput(out)
        WORKER.coverage.misses[key] += 1
        dispatch_output = dispatch_output._replace(topk_output=routing.route())
    return type(layer.quant_method).apply(layer.quant_method, layer, dispatch_output)
