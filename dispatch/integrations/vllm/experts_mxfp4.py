"""Serving gpt-oss's MXFP4 experts in vLLM, on the weights as it swizzles them for OpenAI's Triton kernels.

That kernel is monolithic: it takes the router's logits. So a hit runs vLLM's top-k kernel before ours.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.utils import mxfp4_utils

from tuning_tables.rivals import Rival

from ...ops.moe.fallback import CLAMPED_SWIGLU
from ...ops.moe.operands import MoeOperands, MoeOptions
from ..experts import count_bypass, plan_experts, try_experts
from ..layer_plans import LayerPlan
from ..preconditions import require_parameters
from ..swizzled_experts import OTHER_SWIZZLE, stored_bytes, stored_elements, swizzles_as_we_do
from ..worker import WORKER, LayerKey

EXPERTS_CLASS = "OAITritonMxfp4ExpertsMonolithic"
_OPTIONS = MoeOptions(CLAMPED_SWIGLU)
"""vLLM's kernel has gpt-oss's activation and its constants, whatever the layer's config says."""
_ON_INPUT = "its router weights apply to the input, which vLLM's kernel does in its own way"


def plan_layer(layer: Any, experts: Any) -> LayerPlan:
    """Return the plan for a layer whose kernel, `experts`, is an `EXPERTS_CLASS`."""
    names = "topk_weights topk_ids token_expert_indices gating_output renormalize"
    require_parameters(_custom_ops.topk_softmax, names, more=True)
    if layer.apply_router_weight_on_input:
        return _ON_INPUT
    if not _has_our_layout():
        return OTHER_SWIZZLE
    w13, w2 = (getattr(layer, f"{name}_triton", None) or getattr(layer, name) for name in ("w13_weight", "w2_weight"))
    weights, config = _weights(experts, w13, w2) | {"expert_map": layer.expert_map}, experts.moe_config
    attach = partial(_attach, config, type(experts))
    return plan_experts(weights, config.in_dtype, experts.topk, _OPTIONS, attach, (Rival("vllm/triton"),))


def choose_experts(experts: Any, router_logits: Tensor, weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Run vLLM's top-k kernel, and return the `weights` and `ids` that it fills. `experts` does that work itself."""
    _custom_ops.topk_softmax(weights, ids, torch.empty_like(ids), router_logits.contiguous(), experts.renormalize)
    return weights, ids


@cache
def _has_our_layout() -> bool:
    return swizzles_as_we_do(mxfp4_utils._swizzle_mxfp4)


def _weights(experts: Any, w13: Any, w2: Any) -> dict[str, Any]:
    """Return a layer's tensors, by their names in `MoeOperands`. Each call reads them, since reloads move them."""
    given = experts.quant_config
    return {
        "w13": stored_elements(w13),
        "w2": stored_elements(w2),
        "w13_scale": stored_bytes(given.w1_precision.weight_scale),
        "w2_scale": stored_bytes(given.w2_precision.weight_scale),
        "w13_bias": given.w1_bias,
        "w2_bias": given.w2_bias,
    }


def _attach(config: Any, experts_class: Any, key: LayerKey) -> None:
    config.gemm_dispatch_mxfp4_key = key
    if not hasattr(experts_class.apply, "gemm_dispatch_serves"):
        experts_class.apply = _serving(experts_class.apply)


def _serving(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return our `apply` for `EXPERTS_CLASS`. vLLM passes it every argument by name."""

    @wraps(original)
    def apply(self: Any, *positional: Any, **given: Any) -> Tensor:
        key = getattr(self.moe_config, "gemm_dispatch_mxfp4_key", None)
        if not key or positional or is_dynamo_compiling() or not len(given["hidden_states"]):
            return original(self, *positional, **given)
        out = _try(self, key, given)
        return original(self, **given) if out is None else out

    apply.gemm_dispatch_serves = True  # type: ignore[attr-defined]
    return apply


def _try(experts: Any, key: LayerKey, given: dict[str, Any]) -> Tensor | None:
    """Count a call, and run it on our kernels if a row says so. None means that vLLM must run it."""
    if given["apply_router_weight_on_input"]:
        count_bypass(key, _ON_INPUT)
        return None
    if given.get("routing_replay_out") is not None:
        count_bypass(key, "vLLM records the experts that its kernel chooses")
        return None
    x, shape = given["hidden_states"], (len(given["hidden_states"]), experts.topk)
    weights, ids = x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int32)
    route = partial(choose_experts, experts, given["router_logits"], weights, ids)
    tensors = _weights(experts, given["w1"], given["w2"])
    operands = MoeOperands(x, topk_weights=weights, topk_ids=ids, expert_map=given["expert_map"], **tensors)
    out = try_experts(key, operands, _OPTIONS._replace(global_num_experts=given["global_num_experts"]), route=route)
    WORKER.coverage.misses[key] += out is None
    return out
