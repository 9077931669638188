"""One layer of experts in a live engine, run alone on seeded tokens and routing.

With random weights, a model's tokens hardly depend on its experts. So two engines also compare these outputs.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MOST_ERROR = 0.2
"""In the CPU tests, two right FP8 kernels differ by under 0.1. Leaving out one expert in eight would give 0.35."""
_SAMPLES = 4096


@torch.inference_mode()
def vllm_outputs(model: Any, ms: Sequence[int]) -> list[list[float]]:
    """A sample of the output for each M, from the first layer that has vLLM's Triton kernel."""
    layer = next(each for each in model.modules() if hasattr(each, "w13_weight") and _runs_triton(each))
    kernel = layer.quant_method.moe_kernel
    count, config, outputs = layer.global_num_experts, kernel.moe_config, []
    options = (layer.activation, count, layer.expert_map, layer.apply_router_weight_on_input)
    for m in ms:
        x, *routing = _tokens(m, layer.w13_weight, config.in_dtype, count, config.experts_per_token)
        outputs.append(_sample(kernel.apply(x, layer.w13_weight, layer.w2_weight, *routing, *options)))
    return outputs


@torch.inference_mode()
def sglang_outputs(model: Any, ms: Sequence[int]) -> list[list[float]]:
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    layer = next(each for each in model.modules() if hasattr(each, "moe_runner_config") and hasattr(each, "w13_weight"))
    config, outputs = layer.moe_runner_config, []
    for m in ms:
        x, *routing = _tokens(m, layer.w13_weight, config.params_dtype, config.num_experts, config.top_k)
        outputs.append(_sample(layer(x, StandardTopKOutput(*routing, None))))
    return outputs


def error(theirs: Sequence[float], ours: Sequence[float]) -> float:
    """Relative to the size of theirs, and at most 1, which NaN also gives."""
    distance = math.dist(theirs, ours)
    return distance / size if distance < (size := math.hypot(*theirs)) else float(distance != 0)


def _runs_triton(layer: Any) -> bool:
    kernel = getattr(layer.quant_method, "moe_kernel", None)
    return type(getattr(kernel, "fused_experts", None)).__name__ == "TritonExperts"


def _tokens(m: int, w13: Tensor, dtype: torch.dtype, experts: int, top_k: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(m)
    x = torch.randn(m, w13.shape[-1], generator=generator, device="cpu")
    scores, ids = torch.rand(m, experts, generator=generator, device="cpu").topk(top_k)
    return [each.to(w13.device) for each in (x.to(dtype), scores.softmax(1), ids.int())]


def _sample(out: Tensor) -> list[float]:
    return out.flatten()[:: out.numel() // _SAMPLES | 1].float().tolist()
