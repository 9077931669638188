"""Our small kernels as the `forward` of an engine's norms and gates, where no compiler pass puts them in."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...backends.elementwise.program import ElementwiseSpec
from .. import gemm_ops
from ..layer_plans import Served
from . import elementwise_ops

Forward = Callable[..., Any]


def is_tokens(x: Any, dtype: torch.dtype) -> bool:
    """Return whether `x` is a matrix of tokens of this type. Engines also pass quantised values, and empty batches."""
    return type(x) is Tensor and x.dtype == dtype and x.dim() == 2 and x.shape[0] > 0


def is_batch(x: Any) -> bool:
    """Return whether `x` is [batch, tokens, width] and can be viewed as a matrix, as in `transformers`' code."""
    return type(x) is Tensor and x.dim() == 3 and x.is_contiguous() and x.numel() > 0


def norm_widths(plans: Iterable[Served]) -> set[int]:
    """Return the widths of the norms that we take: those of the served layers' inputs, and so not those of heads."""
    return {plan.weight.k for plan in plans if ElementwiseSpec(norm=True).fits(plan.weight.k)}


def norm_forward(norm: Any, own: Forward) -> Forward:
    """Return an RMS norm's `forward`, with or without a residual add. `own` takes any other form of call.

    It overwrites neither `x` nor `residual`. Both engines allow that, since their torch forms of the norm do not.
    """
    parameters, options = norm._parameters, (norm.variance_epsilon, None, *elementwise_ops.NOT_QUANTIZED)
    alone = elementwise_ops.STEP.bind(..., None, ..., *options)
    with_add = elementwise_ops.STEP.bind(..., ..., ..., *options)

    def forward(x: Any, residual: Any = None, *others: Any, **named: Any) -> Any:
        weight = parameters["weight"]
        has_options = (others or named) and any(each is not None for each in (*others, *named.values()))
        if not has_options and (dtype := weight.dtype) in gemm_ops.HALF:
            if not is_tokens(x, dtype):
                if residual is None and is_batch(x) and x.dtype == dtype:
                    return alone(x.flatten(0, 1), weight)[0].view_as(x)
            elif residual is None:
                return alone(x, weight)[0]
            elif residual.dtype == dtype and residual.shape == x.shape:
                return tuple(with_add(x, residual, weight))
        return own(x, residual, *others, **named)

    return forward


def gate_forward(activation: str, own: Forward) -> Forward:
    """Return the `forward` of a gate: the activation of the first half of each row, times the second half."""
    gate = elementwise_ops.bind(activation, elementwise_ops.NOT_QUANTIZED, False)

    def forward(x: Any, *others: Any, **named: Any) -> Any:
        usual = not others and not named and (is_tokens(x, torch.bfloat16) or is_tokens(x, torch.float16))
        return gate(x)[0] if usual else own(x, *others, **named)

    return forward


def find_gates(
    models: Iterable[Module], served: Iterable[Module], activation_of: Callable[[Module], str | None]
) -> Iterator[tuple[Module, Any, str]]:
    """Yield each gate that lies beside a served layer, as its parent, the gate and its activation."""
    layers = set(served)
    for parent in dict.fromkeys(parent for model in models for parent in model.modules()):
        if layers.intersection(children := list(parent.children())):
            for gate in map(unwrapped, children):
                if activation := activation_of(gate):
                    yield parent, gate, activation


def unwrapped(module: Module) -> Module:
    """Return a module's only child, or else the module. vLLM's Transformers backend wraps each gate in another."""
    children = list(module.children())
    return children[0] if len(children) == 1 else module
