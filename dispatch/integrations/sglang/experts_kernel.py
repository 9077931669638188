"""SGLang's Triton MoE kernel, which a miss falls back on and the tuner races, and the way to its other kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from torch import Tensor

from tuning_tables.weight_formats import SCALE_BLOCK

from ...backends.engine_moe.engine import replaced
from ...ops.moe.fallback import ExpertWeights, local_ids
from ..marlin_experts import sizes_fault

original_fused_experts: Callable[..., Tensor] = fused_moe.fused_experts_impl


def load_layer(experts: ExpertWeights, dtype: torch.dtype, top_k: int, kernel: str) -> Any:
    """Return SGLang's layer as a function of the tokens, the router's weights and its ids. No engine need be running.

    The ids are those of `router_ids`. A swizzled layer takes the router's logits in place of both. None means that
    SGLang cannot run the layer.
    """
    op = experts.op
    try:
        runtime_context.get_exec()
    except ValueError:  # no engine has published its options
        runtime_context.get_context().override_server_args().install()
    if op.has_tiled_experts:
        from .experts_marlin_kernel import load_marlin

        return None if kernel != "marlin" or sizes_fault(experts) else load_marlin(experts, dtype, top_k)
    if op.has_swizzled_experts:
        from .experts_swizzled_kernel import load_swizzled

        return load_swizzled(experts, top_k)
    is_ragged = op.is_blockwise and any(size % SCALE_BLOCK for size in experts.w2.shape[1:])
    if kernel != "triton" or is_ragged:
        return None

    def run(x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        with _on_one_rank():
            return original_fused_experts(
                x,
                experts.w13,
                experts.w2,
                topk_weights,
                topk_ids,
                activation=experts.activation.value,
                use_fp8_w8a8=op.is_fp8,
                per_channel_quant=op.is_rowwise,
                w1_scale=experts.w13_scale,
                w2_scale=experts.w2_scale,
                a1_scale=experts.a1_scale,
                a2_scale=experts.a2_scale,
                block_shape=[SCALE_BLOCK, SCALE_BLOCK] if op.is_blockwise else None,
                filter_expert=experts.expert_map is not None,
            )

    return run


def router_ids(experts: ExpertWeights, topk_ids: Tensor) -> Tensor:
    """Return the expert ids as SGLang passes them to its layer: local to this rank, or -1 for another rank's."""
    local = local_ids(topk_ids, len(experts.w13), experts.expert_map)
    return torch.where(local < len(experts.w13), local, -1).int()


def _on_one_rank() -> AbstractContextManager[Any]:
    """Return a context that gives SGLang a stub process group of one rank. A real one would open a socket."""
    if parallel_state.model_parallel_is_initialized():
        return nullcontext()
    alone = SimpleNamespace(world_size=1)
    answers = {"get_tp_group": lambda: alone, "get_parallel": lambda: SimpleNamespace(tp_group=alone)}
    return replaced(fused_moe, **{name: each for name, each in answers.items() if hasattr(fused_moe, name)})
