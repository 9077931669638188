"""vLLM's Triton kernel for a layer of experts, for the tuner to race. It needs no running engine."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

from tuning_tables.ops import SCALE_BLOCK

from ...ops.moe_fallback import Experts


def moe_product(experts: Experts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Callable[[], Tensor] | None:
    """The kernels that a row would displace, helpers included. Each call reads the tensors anew.

    None where vLLM cannot run the layer.
    """
    op, expert_map, quantisation = experts.op, experts.expert_map, None
    if not x.is_contiguous() or (op.is_blockwise and any(size % SCALE_BLOCK for size in experts.w2.shape[1:])):
        return None
    if op.is_fp8:
        quantisation = fp8_w8a8_moe_quant_config(
            experts.w13_scale,
            experts.w2_scale,
            experts.a1_scale,
            experts.a2_scale,
            per_act_token_quant=op.is_rowwise,
            per_out_ch_quant=op.is_rowwise,
            block_shape=[SCALE_BLOCK, SCALE_BLOCK] if op.is_blockwise else None,
        )
    return partial(
        fused_experts,
        x,
        experts.w13,
        experts.w2,
        topk_weights,
        topk_ids,
        activation=MoEActivation(experts.activation.value),
        global_num_experts=len(experts.w13 if expert_map is None else expert_map),
        expert_map=expert_map,
        quant_config=quantisation,
    )
