"""Running an engine's MLP module as two kernels: our gated GEMM, which also quantizes, and the down projection."""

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

_PROBE_TOKENS = (1, 512)
"""The batch sizes at which a module is probed. It may have a fused kernel of its own for few tokens, or for many."""


class SplitLinear(Protocol):
    """An engine's linear layer as two separate steps: quantizing the input, and the GEMM."""

    def quantize(self, x: Any) -> list[Tensor] | None:
        """Return the input as the GEMM takes it, or None if the engine's own code must run this call."""

    def fuse_mlp(self, activation: str, down: Any) -> Callable[[list[Tensor]], Tensor] | None:
        """Return this layer's GEMM, the activation and the layer `down`, as a function of `quantize`'s result.

        With several ranks the function ends in the `forward` of `down`, so any all-reduce there stays the engine's.
        """


def fused_forward(
    parent: Module,
    gate: Module,
    activation: str,
    linears: Mapping[Any, SplitLinear],
    is_ignored: Callable[[Any], bool] = lambda _: False,
) -> Forward | None:
    """Return a `forward` for a module that computes `down(gate(gate_up(x)))`, or None if it does anything else.

    `gate` is the module of the gated activation. A shared expert may also multiply the result by
    `sigmoid(expert_gate(x))`. `is_ignored` tells which further arguments of a call change nothing, besides None and
    False.
    """
    children = list(parent.children())
    others: list[Any] = [each for each in children if unwrapped(each) is not gate]
    if len(others) not in (2, 3) or not all(inspect.ismethod(each.forward) for each in (parent, gate, *children)):
        return None  # an engine wraps a module's `forward` in a function to offload its weights
    for gate_up, down, *rest in permutations(others):
        expert_gate = rest[0] if rest else None
        if not all(each in linears and each.bias is None for each in (gate_up, down)):
            continue
        if gate_up.output_size != 2 * down.input_size or (rest and getattr(expert_gate, "output_size", 0) != 1):
            continue
        if all(_is_mlp(parent, gate_up, gate, down, expert_gate, tokens) for tokens in _PROBE_TOKENS):
            fused_mlp = linears[gate_up].fuse_mlp(activation, linears[down])
            return fused_mlp and _forward(parent, gate, linears[gate_up].quantize, fused_mlp, expert_gate, is_ignored)
    return None


class _Marker:
    """A placeholder for a layer's result while a module is probed. It allows only multiplication by `factor`."""

    def __init__(self, factor: Tensor | None = None) -> None:
        self._factor, self.scaled = factor, object()

    def __mul__(self, factor: Tensor) -> object:
        return self.scaled if self._factor is not None and torch.equal(factor, self._factor) else None

    __rmul__ = __mul__


def _is_mlp(parent: Module, gate_up: Any, gate: Module, down: Any, expert_gate: Module | None, tokens: int) -> bool:
    """Return whether the module computes down(gate(gate_up(x))), by running it with stub layers."""
    x = torch.full(
        (tokens, gate_up.input_size), 3, dtype=gate_up.params_dtype, device=next(gate_up.parameters()).device
    )
    logits = x[:, :1] / 2
    gate_up_out, activated, out = _Marker(), _Marker(), _Marker(None if expert_gate is None else logits.sigmoid())

    def stub(part: Module, takes: object, gives: object) -> Forward:
        result = (gives, None) if part is not gate and getattr(part, "return_bias", True) else gives
        return lambda given, **named: result if given is takes and not any(named.values()) else None

    calls = [(gate_up, x, gate_up_out), (gate, gate_up_out, activated), (down, activated, out)]
    with ExitStack() as stubs:
        for part, takes, gives in (*calls, (expert_gate, x, logits)):
            if part is not None:
                stubs.enter_context(replaced(part, forward=stub(part, takes, gives)))
        try:
            return parent(x) is (out if expert_gate is None else out.scaled) and bool((x == 3).all())
        except Exception:  # any other forward may fail on markers in any way
            return False


def _forward(
    parent: Module,
    gate: Module,
    quantize: Callable[[Any], list[Tensor] | None],
    fused_mlp: Callable[[list[Tensor]], Tensor],
    expert_gate: Module | None,
    is_ignored: Callable[[Any], bool],
) -> Forward:
    """Return the fused `forward`. It falls back for calls with options, and once a child gets a hook or an adapter."""
    original, children = parent.forward, list(parent._modules.items())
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
                out = fused_mlp(quantized)
                return out if expert_gate is None else output_of(expert_gate, x).sigmoid() * out
            if is_batch(x):
                return forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        return original(*given, **named)

    return forward


def output_of(layer: Module, x: Any) -> Tensor:
    """Call an engine's linear layer, and return its output without the bias that it may return too."""
    out: Tensor | tuple[Tensor, Any] = layer(x)
    return out[0] if isinstance(out, tuple) else out
