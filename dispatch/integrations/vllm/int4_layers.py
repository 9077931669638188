"""Serving the int4 layers that vLLM gives to Machete, Humming or Marlin. Our kernel reads their tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.kernels.linear import HummingLinearKernel, MacheteLinearKernel, MarlinLinearKernel

from tuning_tables.rivals import HUMMING, MACHETE, VLLM_MARLIN

from ...formats.int4.packing import Int4Weight
from .. import gemm_ops
from ..int4_plans import Int4Config, Int4Operands, plan_int4
from ..layer_plans import LayerPlan
from ..preconditions import require_parameters
from . import humming, machete
from .marlin import MARLIN

MACHETE_GEMM = gemm_ops.int4_gemm("vllm_machete_mm", machete.gemm)
MARLIN_GEMM = gemm_ops.int4_gemm("vllm_marlin_mm", MARLIN.gemm, MARLIN.orders)
HUMMING_GEMM = gemm_ops.int4_gemm("vllm_humming_mm", humming.gemm, humming.ORDERS)
GEMMS = {MacheteLinearKernel: MACHETE_GEMM, MarlinLinearKernel: MARLIN_GEMM, HummingLinearKernel: HUMMING_GEMM}
"""Our op for each class of vLLM's kernels."""


def plan_layer(layer: Any, kernel: Any, capability: Any) -> LayerPlan:
    """Return the plan for a layer that has this `MPLinearKernel`. Raise if the release is incompatible."""
    if type(kernel) not in GEMMS or (type(kernel) is HummingLinearKernel and not humming.is_installed()):
        return f"it runs {type(kernel).__name__}"
    require_parameters(type(kernel).apply_weights, "self layer x bias")

    def plan(rival: str, has_our_layout: Callable[[Int4Weight], bool]) -> LayerPlan:
        config, attach = Int4Config.of(kernel.config), partial(_attach, layer, kernel)
        return plan_int4(config, operands(layer, kernel), rival, has_our_layout, capability=capability, attach=attach)

    if type(kernel) is MarlinLinearKernel:
        MARLIN.check_release()
        return plan(VLLM_MARLIN, MARLIN.has_our_layout)
    if type(kernel) is HummingLinearKernel:
        try:
            return plan(HUMMING, partial(humming.has_our_layout, kernel.layer_config))
        except Exception as error:  # Humming has releases of its own, and a fault in it must not cost the other layers
            return f"Humming's layout could not be checked: {error!r:.200}"
    require_parameters(
        _custom_ops.machete_mm, "a b_q b_type out_type b_group_scales b_group_zeros b_group_size", more=True
    )
    return plan(MACHETE, _machete_has_our_layout)


def operands(layer: Any, kernel: Any) -> Int4Operands:
    """Return the tensors that a layer's op takes."""
    if type(kernel) is HummingLinearKernel:  # which renames them
        return layer.weight, layer.weight_scale, layer.zero_point if kernel.config.zero_points else None
    packed, scales, offsets = kernel._get_weight_params(layer)[:3]
    return packed, scales, offsets if kernel.config.zero_points else None


def _machete_has_our_layout(weight: Int4Weight) -> bool:
    return not weight.is_marlin and machete.has_our_layout(weight.dtype, weight.has_zero_points, weight.codes.device)


def _attach(layer: Any, kernel: Any) -> None:
    if type(kernel) is MarlinLinearKernel:
        MARLIN.use_workspace(operands(layer, kernel)[0], getattr(kernel, "workspace", None))
    if type(kernel) is HummingLinearKernel:
        humming.use_locks(layer.weight, kernel.locks)
    kernel.apply_weights = partial(_apply_weights, GEMMS[type(kernel)].call, kernel)


def _apply_weights(gemm: Any, kernel: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = gemm(x, *operands(layer, kernel), bias)
    return out
