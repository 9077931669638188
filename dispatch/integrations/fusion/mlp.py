"""An engine's MLP as our gated GEMM, which also quantises down's input, and then down's GEMM."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import permutations
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module

from ...backends.engine_moe.engine import replaced
from .module_forwards import Forward, is_batch, unwrapped

_TRIAL_TOKENS = (1, 512)
"""A module may have a fused kernel of its own for few tokens, or for many."""


class Linear(Protocol):
    """An engine's linear layer as its two steps, quantising and the GEMM."""

    @property
    def layer(self) -> Any: ...

    def quantize(self, x: Any) -> list[Tensor] | None:
        """Return the input as the GEMM takes it, or None if the engine's own code must run this call."""

    def join(self, activation: str, down: Any) -> Callable[[list[Tensor]], Tensor] | None:
        """Return this layer's GEMM, the gate and the layer `down`, as a function of what `quantize` gives."""


def fused_forward(
    parent: Module,
    gate: Module,
    activation: str,
    linears: Mapping[Any, Linear],
    is_ignored: Callable[[Any], bool] = lambda _: False,
) -> Forward | None:
    """Return a `forward` for a module that computes `down(gate(gate_up(x)))`, or None if it does anything else.

    A shared expert may also multiply that by `sigmoid(weigher(x))`, where `weigher` is a layer with one output.
    `is_ignored` tells which further arguments of a call change nothing, besides None and False.
    """
    children = list(parent.children())
    others: list[Any] = [each for each in children if unwrapped(each) is not gate]
    if len(others) not in (2, 3) or not all(inspect.ismethod(each.forward) for each in (parent, gate, *children)):
        return None  # an engine wraps a module's `forward` in a function to offload its weights
    for gate_up, down, *rest in permutations(others):
        weigher = rest[0] if rest else None
        if not all(each in linears and each.bias is None for each in (gate_up, down)):
            continue
        if gate_up.output_size != 2 * down.input_size or (rest and getattr(weigher, "output_size", 0) != 1):
            continue
        if all(_is_mlp(parent, gate_up, gate, down, weigher, tokens) for tokens in _TRIAL_TOKENS):
            joined = linears[gate_up].join(activation, linears[down])
            return joined and _forward(parent, gate, linears[gate_up].quantize, joined, weigher, is_ignored)
    return None


class _Marker:
    """Stands for a layer's result in a trial. All that it allows is one multiplication, by the given factor."""

    def __init__(self, factor: Tensor | None = None) -> None:
        self._factor, self.product = factor, object()

    def __mul__(self, factor: Tensor) -> object:
        return self.product if self._factor is not None and torch.equal(factor, self._factor) else None

    __rmul__ = __mul__


def _is_mlp(parent: Module, gate_up: Any, gate: Module, down: Any, weigher: Module | None, tokens: int) -> bool:
    """Return whether the module is an MLP, by running it with stub layers that pass markers on."""
    x = torch.full((tokens, gate_up.input_size), 3, dtype=gate_up.params_dtype, device=gate_up.weight.device)
    logits = x[:, :1] / 2
    both, activated, out = _Marker(), _Marker(), _Marker(None if weigher is None else logits.sigmoid())

    def stub(part: Module, takes: object, gives: object) -> Forward:
        result = (gives, None) if part is not gate and getattr(part, "return_bias", True) else gives
        return lambda given, **named: result if given is takes and not any(named.values()) else None

    with ExitStack() as stubs:
        for part, takes, gives in (
            (gate_up, x, both),
            (gate, both, activated),
            (down, activated, out),
            (weigher, x, logits),
        ):
            if part is not None:
                stubs.enter_context(replaced(part, forward=stub(part, takes, gives)))
        try:
            return parent(x) is (out if weigher is None else out.product) and bool((x == 3).all())
        except Exception:  # any other forward may fail on markers in any way
            return False


def _forward(
    parent: Module,
    gate: Module,
    quantize: Callable[[Any], list[Tensor] | None],
    joined: Callable[[list[Tensor]], Tensor],
    weigher: Module | None,
    is_ignored: Callable[[Any], bool],
) -> Forward:
    """The module's own code runs with any option that the trial lacked, and once a part has a hook or an adapter."""
    own, children = parent.forward, list(parent._modules.items())
    parts = dict.fromkeys((gate, *parent.children()))
    hooks = [each for part in parts for each in (part._forward_hooks, part._forward_pre_hooks)]

    def is_unchanged() -> bool:
        for name, child in children:
            if parent._modules[name] is not child:
                return False
        return not any(hooks)

    def forward(*given: Any, **named: Any) -> Any:
        x, *options = *given, *named.values()
        has_options = options and not all(each is None or each is False or is_ignored(each) for each in options)
        if given and not has_options and is_unchanged():
            if (quantized := quantize(x)) is not None:
                out = joined(quantized)
                return out if weigher is None else _output_of(weigher, x).sigmoid() * out
            if is_batch(x):
                return forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        return own(*given, **named)

    return forward


def _output_of(layer: Module, x: Tensor) -> Tensor:
    out: Tensor | tuple[Tensor, Any] = layer(x)
    return out[0] if isinstance(out, tuple) else out
