"""Our elementwise kernels as the `forward` of an engine's norm and activation modules, for uncompiled models."""

from collections.abc import Callable, Iterable, Iterator
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...backends.elementwise.program import ElementwiseSpec
from .. import gemm_ops
from ..layer_plans import ServedLayers
from ..worker import modules_of
from . import elementwise_ops

Forward = Callable[..., Any]
GELUS = {"tanh": "gelu_tanh", "none": "gelu"}
"""Our name for each value of `approximate` in an engine's `GeluAndMul`."""


def is_token_matrix(x: Any, dtype: torch.dtype) -> bool:
    """Return whether `x` is a non-empty matrix of this dtype. Engines also pass quantized values and empty batches."""
    return type(x) is Tensor and x.dtype == dtype and x.dim() == 2 and x.shape[0] > 0


def is_batch(x: Any) -> bool:
    """Return whether `x` is [batch, tokens, width] and can be viewed as a matrix, as in `transformers`' code."""
    return type(x) is Tensor and x.dim() == 3 and x.is_contiguous() and x.numel() > 0


def norm_widths(served: ServedLayers) -> set[int]:
    """Return the widths of the norms to replace: those of the served layers' inputs, and so not those of heads."""
    return {plan.key.k for plan in served.values() if ElementwiseSpec(norm=True).fits(plan.key.k)}


def norm_forward(norm: Any, original: Forward) -> Forward:
    """Return an RMS norm's `forward`, with or without a residual add. `original` runs any other form of call.

    The result overwrites neither `x` nor `residual`. Both engines allow that, since their own torch norms do not.
    """
    parameters, options = norm._parameters, (norm.variance_epsilon, None, *elementwise_ops.NOT_QUANTIZED)
    alone = elementwise_ops.STEP.bind(..., None, ..., *options)
    with_add = elementwise_ops.STEP.bind(..., ..., ..., *options)

    def forward(x: Any, residual: Any = None, *others: Any, **named: Any) -> Any:
        weight = parameters["weight"]
        has_options = (others or named) and any(each is not None for each in (*others, *named.values()))
        if not has_options and (dtype := weight.dtype) in gemm_ops.HALF:
            if not is_token_matrix(x, dtype):
                if residual is None and is_batch(x) and x.dtype == dtype:
                    return alone(x.flatten(0, 1), weight)[0].view_as(x)
            elif residual is None:
                return alone(x, weight)[0]
            elif residual.dtype == dtype and residual.shape == x.shape:
                return tuple(with_add(x, residual, weight))
        return original(x, residual, *others, **named)

    return forward


def gate_forward(activation: str, original: Forward) -> Forward:
    """Return the `forward` of a gated activation module. `original` runs calls that are not on a 16-bit matrix."""
    gate = elementwise_ops.bind(activation, elementwise_ops.NOT_QUANTIZED, False)

    def forward(x: Any, *others: Any, **named: Any) -> Any:
        usual = not others and not named and (is_token_matrix(x, torch.bfloat16) or is_token_matrix(x, torch.float16))
        return gate(x)[0] if usual else original(x, *others, **named)

    return forward


def find_gates(
    models: Iterable[Module], served: ServedLayers, silu_class: Any, gelu_class: Any
) -> Iterator[tuple[Module, Any, str]]:
    """Yield the parent, the module and the activation's name of each gated activation beside a served layer."""
    for parent in (each for each in modules_of(models) if served.keys() & each.children()):
        for gate in map(unwrapped, parent.children()):
            if type(gate) is silu_class:
                yield parent, gate, "silu"
            elif type(gate) is gelu_class and gate.approximate in GELUS:
                yield parent, gate, GELUS[gate.approximate]


def find_gate_ups(models: Iterable[Module], served: ServedLayers, silu_class: Any, gelu_class: Any) -> set[Any]:
    """Return the served layers beside a gated activation whose output is twice as wide as another's input."""
    parents = (parent for parent, _, _ in find_gates(models, served, silu_class, gelu_class))
    pairs = (pair for parent in parents for pair in permutations(served.keys() & parent.children(), 2))
    return {gate_up for gate_up, down in pairs if served[gate_up].key.n == 2 * served[down].key.k}


def unwrapped(module: Module) -> Any:
    """Return a module's only child, or else the module. vLLM's Transformers backend wraps each activation module."""
    children = list(module.children())
    return children[0] if len(children) == 1 else module
