"""Putting our small kernels into a loaded SGLang model. It has no compiler pass, so each is a module's `forward`.

No module knows who reads a norm's result, so a norm and the quantising after it stay two kernels.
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
from ..layer_plans import Plan, Served
from ..preconditions import require_parameters
from .linears import Linear

_NORM_OPTIONS = ("variance_size_override", "cast_x_before_out_mul", "fp32_residual", "override_orig_dtype")


def plan_changes(model: torch.nn.Module, plans: Mapping[Any, Plan]) -> list[Callable[[], None]]:
    """Changes nothing yet, and raises if this release is not as we expect."""
    require_parameters(RMSNorm.forward_cuda, "self x residual", more=True)
    served = {layer: plan for layer, plan in plans.items() if isinstance(plan, Served)}
    linears = {layer: linear for layer, plan in served.items() if (linear := Linear.of(layer, plan))}
    forwards = [*_norms(model, module_forwards.norm_widths(served.values())), *_gates(model, served, linears)]
    changes: list[Callable[[], None]] = [partial(setattr, module, "forward", forward) for module, forward in forwards]
    activations = {name for module in model.modules() if (name := _activation_of(module))}
    changes.append(partial(coverage.warm_up_gated, {plan.out_dtype for plan in served.values()}, activations))
    return [*changes, *(linear.take_quantizing for linear in linears.values() if linear.quantizes)]


def _norms(model: Any, widths: set[int]) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Those as wide as a layer's input, and so not norms over heads. SGLang joins fixed scales to a norm itself."""
    for norm in (each for each in model.modules() if type(each) is RMSNorm):
        fixed = getattr(getattr(norm, "_quant_linear", None), "input_scale", None) is not None
        plain = norm.has_weight and not fixed and not any(getattr(norm, name) for name in _NORM_OPTIONS)
        if plain and norm.hidden_size in widths:
            yield norm, module_forwards.norm_forward(norm, partial(RMSNorm.forward, norm))


def _gates(
    model: torch.nn.Module, served: Mapping[Any, Served], linears: Mapping[Any, Linear]
) -> Iterator[tuple[Any, Callable[..., Any]]]:
    kinds = (MergedColumnParallelLinear, RowParallelLinear)
    parts = {layer: linear for layer, linear in linears.items() if type(layer) in kinds}
    for parent, gate, activation in module_forwards.find_gates([model], served, _activation_of):
        yield gate, module_forwards.gate_forward(activation, partial(type(gate).forward, gate))
        if forward := mlp.fused_forward(parent, gate, activation, parts, lambda each: isinstance(each, ForwardBatch)):
            yield parent, forward


def _activation_of(module: Any) -> str | None:
    if type(module) is GeluAndMul:
        return {"tanh": "gelu_tanh", "none": "gelu"}.get(module.approximate)
    return "silu" if type(module) is SiluAndMul else None
