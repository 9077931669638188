"""Serving the int4 layers that SGLang gives to Marlin. Our kernel reads Marlin's tensors, so they are not copied."""

from functools import partial
from typing import Any

from torch import Tensor

from tuning_tables.rivals import SGLANG_MARLIN

from .. import gemm_ops
from ..int4_plans import Int4Config, Int4Operands, plan_int4
from ..layer_plans import LayerPlan
from ..preconditions import require_parameters
from .marlin import MARLIN

GEMM = gemm_ops.int4_gemm("sglang_marlin_mm", MARLIN.gemm, MARLIN.orders)
_gemm = GEMM.call
_AWQ, _GPTQ, _COMPRESSED = "AWQMarlinLinearScheme", "GPTQMarlinLinearScheme", "CompressedTensorsWNA16"
"""SGLang's schemes that run Marlin. Subclasses are for other hardware, and have other names."""


def runs_marlin(layer: Any) -> bool:
    """Return whether SGLang gives a layer's packed integer weights to Marlin."""
    return type(getattr(layer, "scheme", None)).__name__ in (_AWQ, _GPTQ, _COMPRESSED)


def plan_layer(layer: Any, capability: Any) -> LayerPlan:
    """Return the plan for a layer that runs Marlin. Raise if the release is incompatible."""
    scheme = layer.scheme
    MARLIN.check_release()
    require_parameters(type(scheme).apply_weights, "self layer x bias")
    if (kind := type(scheme).__name__) == _AWQ:
        awq, shape = scheme.kernel.quant_config, (layer.output_size_per_partition, layer.input_size_per_partition)
        config, owner = Int4Config(awq.quant_type, layer.params_dtype, *shape, awq.group_size, False), layer
    else:
        owner = scheme.kernel if kind == _GPTQ else scheme
        config = Int4Config.of(owner.kernel_config)
    attach = partial(_attach, layer, owner.workspace)
    tensors = operands(layer)
    return plan_int4(config, tensors, SGLANG_MARLIN, MARLIN.has_our_layout, capability=capability, attach=attach)


def operands(layer: Any) -> Int4Operands:
    """Return the tensors that a layer's op takes. SGLang gives a layer with no zero points an empty tensor of them."""
    if hasattr(layer, "qweight"):
        packed, scales, zero_points = layer.qweight, layer.scales, layer.qzeros
    else:
        packed, scales, zero_points = layer.weight_packed, layer.weight_scale, layer.weight_zero_point
    return packed, scales, zero_points if zero_points.numel() else None


def _attach(layer: Any, workspace: Tensor) -> None:
    MARLIN.use_workspace(operands(layer)[0], workspace)
    layer.scheme.apply_weights = apply_weights


def apply_weights(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """Our `apply_weights` for a served layer's scheme."""
    out: Tensor = _gemm(x, *operands(layer), bias)
    return out
