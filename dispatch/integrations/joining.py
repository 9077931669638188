"""Rewrites of a functional graph, which make one kernel of neighbouring steps. They go by ops, and know no model."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..backends.quantizing import Quantizing, Scales
from ..backends.sm90.tokenwise.program import Work
from ..ops.library import LIBRARY, TORCH_OPS
from ..tensors.layouts import HALF_OPS
from . import gated
from .products import SCALED_PRODUCTS
from .steps import NOT_ROUNDED

_STEP = TORCH_OPS.engine_step.default
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten.reshape.default, torch.ops.aten._unsafe_view.default)
_ROUNDING = len(NOT_ROUNDED)


def take_norms(graph: fx.Graph, norms: Collection[Any]) -> None:
    """`norms` are the engine's ops, which name their arguments as vLLM's do. One with a residual gives the sum second.

    A norm over heads, or of a slice, stays with the compiler, which joins it to the rotary embedding.
    """
    for node in [each for each in graph.nodes if each.target in norms]:
        given = dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False)) | node.kwargs
        x, residual, weight = given["x"], given.get("x_residual"), given["weight"]
        if weight is None or given.get("variance_size") is not None or not _suits_norm(x, residual, weight):
            continue
        if residual is None and not _feeds_ours(node):
            continue
        joined = _add(node, _STEP, (x, residual, weight, given["epsilon"], None, *NOT_ROUNDED))
        if residual is None:
            node.replace_all_uses_with(_add(node, operator.getitem, (joined, 0)))
        else:
            node.replace_all_uses_with(joined)
        graph.erase_node(node)


def join_quantizing(graph: fx.Graph) -> None:
    """A norm or a gate whose result is only quantised does that itself.

    Like vLLM's own fused kernels, it does not round its scales to powers of two, which would add to the error.
    """
    for node in list(graph.find_nodes(op="call_function", target=_STEP)):
        x, _, weight, _, activation = node.args[:-_ROUNDING]
        path = _sole_source(x)
        if weight is not None or activation or not path or path[-1].target is not operator.getitem:
            continue
        before, index = path[-1].args
        if before.target is not _STEP or index or before.args[-_ROUNDING] != Scales.NONE:
            continue
        work = Work(norm=before.args[2] is not None, quantizing=Quantizing(Scales(node.args[-_ROUNDING])))
        if not _has_kernel(work, x) or sum(user.args[1] == 0 for user in before.users) > 1:
            continue
        # It goes where the first step was, since the sum may be read before the second.
        scales, _, padding, scale = node.args[-_ROUNDING:]
        if scale is not None and scale.op != "placeholder":
            continue
        joined = _add(before, _STEP, (*before.args[:-_ROUNDING], scales, False, padding, scale))
        node.replace_all_uses_with(joined)
        _erase(node, *path)
        for total in list(before.users):
            total.args = (joined, len(joined.meta["val"]) - 1)
        _erase(before)


def join_gates(graph: fx.Graph) -> None:
    """A product of ours whose result only goes through a gate becomes one op with that step."""
    for node in list(graph.find_nodes(op="call_function", target=_STEP)):
        x, _, _, _, activation, *rounding = node.args
        path = _sole_source(x) if activation else []
        if not path or getattr(path[-1].target, "namespace", None) != LIBRARY.ns:
            continue
        name, operands = path[-1].target._opname, path[-1].args
        if name == "engine_linear":
            operands = (*operands[:2], None, None, _value(path[-1]).dtype, operands[2])
        elif name not in SCALED_PRODUCTS:
            continue
        node.replace_all_uses_with(_add(node, gated.OP, (name, *operands, activation, *rounding)))
        _erase(node, *path)


def _sole_source(node: fx.Node) -> list[Any]:
    """From a node back through views that change nothing. Empty if anything else reads one of them."""
    path = [node]
    while path[-1].target in _VIEWS:
        view, base = path[-1], path[-1].all_input_nodes[0]
        if not statically_known_true(sym_eq(tuple(_value(view).shape), tuple(_value(base).shape))):
            break
        path.append(base)
    return path if all(len(each.users) == 1 for each in path) else []


def _erase(*nodes: fx.Node) -> None:
    for node in nodes:
        node.graph.erase_node(node)


def _add(place: fx.Node, target: Callable[..., Any], arguments: Sequence[Any]) -> fx.Node:
    """A new node just before `place`."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, tuple(arguments))
    values = fx.map_arg(node.args, _value)
    with torch._guards.detect_fake_mode(values):  # type: ignore[union-attr]
        node.meta["val"] = target(*values)
    return node


def _value(node: fx.Node) -> Any:
    return node.meta["val"]


def _has_kernel(work: Work, x: fx.Node) -> bool:
    width = _value(x).shape[-1]
    return isinstance(width, int) and work.fits(width)


def _suits_norm(x: fx.Node, residual: fx.Node | None, weight: fx.Node) -> bool:
    first, *others = (_value(each) for each in (x, residual, weight) if each is not None)
    alike = all(each.dtype == first.dtype for each in others) and _value(weight).dim() == 1
    alike = alike and (residual is None or statically_known_true(sym_eq(tuple(first.shape), tuple(others[0].shape))))
    return alike and first.dim() == 2 and first.dtype in HALF_OPS and _has_kernel(Work(norm=True), x)


def _feeds_ours(node: fx.Node) -> bool:
    return any(
        _feeds_ours(user) if user.target in _VIEWS else getattr(user.target, "namespace", None) == LIBRARY.ns
        for user in node.users
    )
