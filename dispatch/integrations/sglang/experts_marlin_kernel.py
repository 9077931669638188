"""SGLang's Marlin kernel for 4-bit experts, which a miss falls back on and the tuner races."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from sglang.srt.layers.quantization import marlin_utils
from torch import Tensor

from ...ops.moe.fallback import SWIGLU_ALPHA, SWIGLU_LIMIT, ExpertWeights
from ..marlin_experts import with_marlin_zero_points

MODULE: Any = import_module("sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe")
"""Every scheme imports `fused_marlin_moe` from this at each call."""
original_marlin_moe: Callable[..., Tensor] = MODULE.fused_marlin_moe
_BLOCKS_PER_SM = 4
"""SGLang's schemes give Marlin a lock for this many blocks on each SM."""


def load_marlin(experts: ExpertWeights, dtype: torch.dtype, top_k: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Return SGLang's Marlin on our own codes and scales, as a function of the tokens and their routing.

    Its workspace is made once. Some schemes clear one at each call, but they do that before a hit too.
    """
    stored = with_marlin_zero_points(experts)
    options = {
        "global_num_experts": -1 if experts.expert_map is None else len(experts.expert_map),
        "expert_map": experts.expert_map,
        "w1_zeros": stored.w13_zero_points,
        "w2_zeros": stored.w2_zero_points,
        "w1_bias": stored.w13_bias,
        "w2_bias": stored.w2_bias,
        "workspace": marlin_utils.marlin_make_workspace(experts.w13.device, _BLOCKS_PER_SM),
        "num_bits": 4,
        "activation": experts.activation.value,
        **({"gemm1_alpha": SWIGLU_ALPHA, "clamp_limit": float(SWIGLU_LIMIT)} if experts.op.is_mx else {}),
    }
    weights = (stored.w13, stored.w2, stored.w13_scale, stored.w2_scale)

    def run(x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        logits = topk_weights  # only their length is read
        return original_marlin_moe(x, *weights, logits, topk_weights, topk_ids, **options)

    return run
