"""Putting our small kernels into a loaded SGLang model. It has no compiler pass, so each is a module's `forward`.

No module knows who reads a norm's result, so a norm and the quantising after it stay two kernels.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from torch import Tensor

from ...backends.sm90.tokenwise.program import Work
from .. import coverage, steps
from ..plans import Plan, Served
from ..switch import require_parameters
from . import mlp
from .linears import Linear, is_tokens

_NORM_OPTIONS = ("variance_size_override", "cast_x_before_out_mul", "fp32_residual", "override_orig_dtype")


def plan_changes(model: torch.nn.Module, plans: Mapping[Any, Plan]) -> list[Callable[[], None]]:
    """Changes nothing yet, and raises if this release is not as we expect."""
    require_parameters(RMSNorm.forward_cuda, "self x residual", more=True)
    served = {layer: plan for layer, plan in plans.items() if isinstance(plan, Served)}
    linears = {layer: linear for layer, plan in served.items() if (linear := Linear.of(layer, plan))}
    forwards = [*_norms(model, {plan.weight.k for plan in served.values()}), *_gates(model, served, linears)]
    changes: list[Callable[[], None]] = [partial(setattr, module, "forward", forward) for module, forward in forwards]
    activations = {name for module in model.modules() if (name := _activation_of(module))}
    changes.append(partial(coverage.warm_up_gated, {plan.out_dtype for plan in served.values()}, activations))
    return [*changes, *(linear.take_quantizing for linear in linears.values() if linear.quantizes)]


def _norms(model: Any, widths: set[int]) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Those as wide as a layer's input, and so not norms over heads. SGLang joins fixed scales to a norm itself."""
    for norm in (each for each in model.modules() if type(each) is RMSNorm):
        fixed = getattr(getattr(norm, "_quant_linear", None), "input_scale", None) is not None
        plain = norm.has_weight and not fixed and not any(getattr(norm, name) for name in _NORM_OPTIONS)
        if plain and norm.hidden_size in widths and Work(norm=True).fits(norm.hidden_size):
            yield norm, partial(_norm, norm)


def _gates(
    model: torch.nn.Module, served: Mapping[Any, Served], linears: Mapping[Any, Linear]
) -> Iterator[tuple[Any, Callable[..., Any]]]:
    for parent in model.modules():
        children = list(parent.children())
        for gate in children if served.keys() & children else ():
            if activation := _activation_of(gate):
                yield gate, partial(_gate, gate, activation)
                if forward := mlp.fused_forward(parent, gate, activation, linears):
                    yield parent, forward


def _activation_of(module: Any) -> str | None:
    if type(module) is GeluAndMul:
        return {"tanh": "gelu_tanh", "none": "gelu"}.get(module.approximate)
    return "silu" if type(module) is SiluAndMul else None


def _gate(module: Any, activation: str, x: Any, *others: Any, **named: Any) -> Any:
    if others or named or not is_tokens(x):
        return type(module).forward(module, x, *others, **named)
    return steps.gate(activation, x)


def _norm(norm: Any, x: Any, residual: Tensor | None = None, *others: Any, **named: Any) -> Any:
    """As in SGLang's own torch form of it, `x` and `residual` are not overwritten."""
    usual = is_tokens(x) and x.dtype == norm.weight.dtype and all(each is None for each in (*others, *named.values()))
    if not usual or (residual is not None and (residual.dtype, residual.shape) != (x.dtype, x.shape)):
        return type(norm).forward(norm, x, residual, *others, **named)
    results = steps.step(x, residual, norm.weight, norm.variance_epsilon, None, *steps.NOT_ROUNDED)
    return results[0] if residual is None else tuple(results)
