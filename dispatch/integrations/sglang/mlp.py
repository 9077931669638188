"""A module that computes only `down(gate(gate_up(x)))`, as a gated product that also rounds down's input."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch.nn import Module

from .. import gated
from .linears import Linear, is_tokens

_TRIAL_TOKENS = (1, 512)
"""A module may have a fused kernel of its own for few tokens, or for many."""


def fused_forward(
    parent: Module, gate: Module, activation: str, linears: Mapping[Any, Linear]
) -> Callable[..., Any] | None:
    children = dict(parent.named_children())
    by_type = {type(each): linears.get(each) for each in children.values() if each is not gate}
    first, second = by_type.get(MergedColumnParallelLinear), by_type.get(RowParallelLinear)
    if len(children) != 3 or not first or not second or first.layer.bias is not None or second.layer.bias is not None:
        return None
    if any("forward" in vars(each) for each in (parent, *children.values())):  # such as for offloading
        return None
    if not all(_is_chain(parent, (first.layer, gate, second.layer), tokens) for tokens in _TRIAL_TOKENS):
        return None
    return partial(_forward, parent, children, first, activation, second)


def _is_chain(parent: Module, parts: tuple[Any, Any, Any], tokens: int) -> bool:
    """Tries it with parts that pass markers on. Any other step on a marker raises, or gives another result."""
    (gate_up, gate, down), (both, activated, out) = parts, (object(), object(), object())
    x = torch.full((tokens, gate_up.input_size), 3, dtype=gate_up.params_dtype, device=gate_up.weight.device)

    def step(takes: object, gives: object) -> Callable[..., object]:
        return lambda given, **named: gives if given is takes and not any(named.values()) else None

    gate_up.forward, gate.forward = step(x, (both, None)), step(both, activated)
    down.forward = step(activated, (out, None))
    try:
        return parent(x) is out and bool((x == 3).all())
    except Exception:  # any other forward may fail on markers in any way
        return False
    finally:
        del gate_up.forward, gate.forward, down.forward


def _forward(
    parent: Module,
    children: dict[str, Module],
    first: Linear,
    activation: str,
    second: Linear,
    *given: Any,
    **named: Any,
) -> Any:
    """The module's own code runs with any option that the trial lacked, and once a part has a hook or an adapter."""
    x, *options = *given, *named.values()
    usual = given and is_tokens(x) and x.dtype == first.layer.params_dtype
    usual = usual and all(each is None or each is False or isinstance(each, ForwardBatch) for each in options)
    changed = any(
        parent._modules[name] is not part or part._forward_hooks or part._forward_pre_hooks
        for name, part in children.items()
    )
    if not usual or changed:
        return type(parent).forward(parent, *given, **named)
    operands = first.operands(first.round(x))
    return second.multiply(gated.product(first.product, *operands, x.dtype, None, activation, *second.rounding), None)
