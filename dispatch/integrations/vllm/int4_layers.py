"""Serving the int4 layers that vLLM gives to Machete. Our kernel reads Machete's tensors, so they are not copied."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.kernels.linear import MacheteLinearKernel

from tuning_tables import InputError
from tuning_tables.rivals import MACHETE, Rival

from ...formats.int4.packing import check_weight
from .. import gemm_ops
from ..engine_ops import plain_tensor
from ..layer_plans import LayerPlan, ServedLayer
from ..preconditions import require_parameters
from . import machete

GEMM = gemm_ops.int4_gemm("vllm_machete_mm", machete.gemm)
_gemm = GEMM.call


def plan_layer(layer: Any, kernel: Any) -> LayerPlan:
    """Return the plan for a layer that has this `MPLinearKernel`. Raise if the release is incompatible."""
    if type(kernel) is not MacheteLinearKernel:
        return f"it runs {type(kernel).__name__}"
    require_parameters(MacheteLinearKernel.apply_weights, "self layer x bias")
    require_parameters(
        _custom_ops.machete_mm, "a b_q b_type out_type b_group_scales b_group_zeros b_group_size", more=True
    )
    config = kernel.config
    if config.weight_type != machete.CODE_TYPES[bool(config.zero_points)]:
        return f"its weights have {config.weight_type.size_bits} bits"
    if getattr(config, "has_g_idx", False):
        return "its weights are in act-order"
    if config.act_type not in gemm_ops.HALF:
        return "its activations are not bf16 or fp16"
    packed, scales, offsets = map(plain_tensor, operands(layer, kernel))
    try:
        weight = gemm_ops.int4_weight(packed, scales, offsets)
        check_weight(weight)
    except (InputError, RuntimeError) as error:
        return f"our kernel cannot read its tensors: {error}"
    group_size = weight.k if config.group_size == -1 else config.group_size
    if (weight.k, weight.n) != tuple(config.partition_weight_shape) or group_size * len(scales) != weight.k:
        return "its tensors do not have the shapes that its config gives"
    if not machete.has_our_layout(config.act_type, weight.has_zero_points, packed.device):
        return "this release's Machete orders its weights in another way than our kernel reads them"
    attach = partial(setattr, kernel, "apply_weights", partial(_apply_weights, kernel))
    return ServedLayer(gemm_ops.int4_layer_key(weight), config.act_type, attach, rivals=(Rival(MACHETE),))


def operands(layer: Any, kernel: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return a Machete layer's packed codes, its scales, and its offsets or None."""
    packed, scales, offsets = kernel._get_weight_params(layer)[:3]
    return packed, scales, offsets if kernel.config.zero_points else None


def _apply_weights(kernel: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = _gemm(x, *operands(layer, kernel), bias)
    return out
