"""OpenAI's Triton kernels as SGLang 0.5 runs them for gpt-oss's MXFP4 experts, for the tuner to race."""

from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.moe import topk, utils
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.quantization import mxfp4
from torch import Tensor

from ...backends.engine_moe.engine import replaced
from ...formats.mx.swizzle import unpack_experts
from ...ops.moe.fallback import SWIGLU_ALPHA, SWIGLU_LIMIT, ExpertWeights


def choose_experts(router_logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """Return the top-k weights and int32 ids that a hit needs, from the kernel that SGLang's other backends run."""
    tokens = router_logits  # only their count and device are read
    weights, ids = topk.fused_topk(tokens, router_logits, top_k, renormalize)
    return weights, ids.int()


class SwizzledLayer(NamedTuple):
    """A layer with its routing, as a function of the tokens and the router's logits."""

    top_k: int
    method: Any
    layer: Any

    def __call__(self, x: Tensor, router_logits: Tensor) -> Tensor:
        routed = StandardDispatchOutput(x, None, topk.TritonKernelTopKOutput(*topk.routing(router_logits, self.top_k)))
        out: Tensor = self.method.apply(self.layer, routed).hidden_states
        return out

    def before_hit(self, router_logits: Tensor, *_: Tensor) -> None:
        """Run what the plugin does before our kernels when they take this layer's call."""
        choose_experts(router_logits, self.top_k)


def load_swizzled(experts: ExpertWeights, top_k: int) -> SwizzledLayer | None:
    """Return the layer with weights that SGLang has swizzled for itself, or None where this install cannot run it."""
    backend, (_, w13, w2, w13_scale, w2_scale, *_) = getattr(utils.MoeRunnerBackend, "TRITON_KERNELS", None), experts
    is_installed = backend is not None and hasattr(mxfp4, "_swizzle_mxfp4") and find_spec("triton_kernels")
    if not is_installed or w13_scale is None or w2_scale is None or experts.expert_map is not None:
        return None
    layer: Any = torch.nn.Module()
    for gemm, *parts, bias in (("w13", w13, w13_scale, experts.w13_bias), ("w2", w2, w2_scale, experts.w2_bias)):
        stored: tuple[Any, ...] = (*unpack_experts(*parts), bias)
        for name, each in zip(("weight", "weight_scale", "weight_bias"), stored, strict=True):
            layer.register_parameter(f"{gemm}_{name}", torch.nn.Parameter(each, requires_grad=False))
    layer.moe_ep_size = 1
    config = MoeRunnerConfig(top_k=top_k, gemm1_alpha=SWIGLU_ALPHA, gemm1_clamp_limit=float(SWIGLU_LIMIT))
    with replaced(mxfp4, get_moe_runner_backend=lambda: backend):
        method = mxfp4.Mxfp4MoEMethod(prefix="experts")
        method.create_moe_runner(layer, config)
        method.process_weights_after_loading(layer)
    return SwizzledLayer(top_k, method, layer)
