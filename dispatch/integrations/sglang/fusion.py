"""Fusion for a loaded SGLang model. SGLang has no compiler pass, so our kernels replace the modules' `forward`.

No module knows what reads a norm's result, so a norm and the quantization after it stay two kernels.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from sglang.srt.model_executor.forward_batch_info import ForwardBatch

from .. import coverage
from ..fusion import mlp, module_forwards
from ..layer_plans import Patch, ServedLayers
from ..preconditions import require_parameters
from .split_linear import SglangLinear

_NORM_OPTIONS = ("variance_size_override", "cast_x_before_out_mul", "fp32_residual", "override_orig_dtype")


def plan_patches(model: torch.nn.Module, served: ServedLayers) -> list[Patch]:
    """Return the patches for the model's modules. This changes nothing, and raises if the release is incompatible."""
    require_parameters(RMSNorm.forward_cuda, "self x residual", more=True)
    linears = {layer: linear for layer, plan in served.items() if (linear := SglangLinear.of(layer, plan))}
    gates = list(module_forwards.find_gates([model], served, SiluAndMul, GeluAndMul))
    forwards = [*_norm_forwards(model, module_forwards.norm_widths(served)), *_mlp_forwards(gates, linears)]
    patches: list[Patch] = [partial(setattr, module, "forward", forward) for module, forward in forwards]
    patches.append(partial(coverage.warm_up_gated, served, [activation for _, _, activation in gates]))
    return [*patches, *(linear.attach for linear in linears.values() if linear.fp8_gemm)]


def _norm_forwards(model: Any, widths: set[int]) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Yield each plain RMS norm of these widths with its new `forward`. SGLang itself fuses norms with fixed scales."""
    for norm in (each for each in model.modules() if type(each) is RMSNorm):
        fixed = getattr(getattr(norm, "_quant_linear", None), "input_scale", None) is not None
        plain = norm.has_weight and not fixed and not any(getattr(norm, name) for name in _NORM_OPTIONS)
        if plain and norm.hidden_size in widths:
            yield norm, module_forwards.norm_forward(norm, partial(RMSNorm.forward, norm))


def _mlp_forwards(gates: list[Any], linears: Mapping[Any, SglangLinear]) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Yield each gated activation module, and each MLP that we can fuse whole, with its new `forward`."""
    kinds = (MergedColumnParallelLinear, RowParallelLinear)
    parts = {layer: linear for layer, linear in linears.items() if type(layer) in kinds}
    for parent, gate, activation in gates:
        yield gate, module_forwards.gate_forward(activation, partial(type(gate).forward, gate))
        if forward := mlp.fused_forward(parent, gate, activation, parts, lambda each: isinstance(each, ForwardBatch)):
            yield parent, forward
