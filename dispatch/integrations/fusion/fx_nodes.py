"""Helpers that read and edit the nodes of a functional FX graph, whose values are fake tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor.pattern_matcher import fwd_only
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ...ops.library import LIBRARY

VIEWS = (torch.ops.aten.view.default, torch.ops.aten.reshape.default, torch.ops.aten._unsafe_view.default)
_GENERATED = ("aten", "prims", "vllm_ir")
"""The namespaces of the ops that the compiler writes its own kernels for."""


def calls_of(graph: fx.Graph, target: Any) -> list[Any]:
    """Return the graph's calls of an op, in order."""
    return list(graph.find_nodes(op="call_function", target=target))


def arguments_of(node: Any) -> dict[str, Any]:
    """Return the arguments of a call of a custom op, by their names in its schema."""
    return dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False), **node.kwargs)


def value(node: fx.Node) -> Any:
    """Return the fake tensor, or the list of them, that a node computes."""
    return node.meta["val"]


def same_shape(one: fx.Node, other: fx.Node) -> bool:
    """Return whether two nodes have the same shape for every value of the graph's symbolic sizes."""
    return bool(statically_known_true(sym_eq(tuple(value(one).shape), tuple(value(other).shape))))


def is_token_matrix(node: fx.Node) -> bool:
    """Return whether a node is a matrix or a batch of one matrix, which is how `transformers` holds the tokens."""
    shape = value(node).shape
    return len(shape) >= 2 and all(statically_known_true(size == 1) for size in shape[:-2])


def is_ours(node: fx.Node) -> bool:
    """Return whether a node is a call of one of our custom ops, or a result of such a call."""
    return bool(_namespace(node) == LIBRARY.ns)


def is_generated(node: fx.Node) -> bool:
    """Return whether Inductor generates the kernel for a node, and so could fuse the next op into that kernel."""
    return _namespace(base_of(node)) in _GENERATED


def base_of(node: fx.Node) -> fx.Node:
    """Return the node that `node` is a view of, or `node` itself if it is no view."""
    return base_of(node.all_input_nodes[0]) if node.target in VIEWS else node


def readers_of(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that read a node's value, directly or through views."""
    return [reader for user in node.users for reader in (readers_of(user) if user.target in VIEWS else [user])]


def insert_call(place: fx.Node, target: Callable[..., Any], arguments: Sequence[Any]) -> fx.Node:
    """Insert a call of `target` just before `place`, and return its node."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, tuple(arguments))
    values = fx.map_arg(node.args, value)
    with torch._guards.detect_fake_mode(values):  # type: ignore[union-attr]
        node.meta["val"] = target(*values)
    return node


def reshaped(place: fx.Node, tokens: fx.Node, dims: int = 2) -> fx.Node:
    """Return the matrix `tokens` with `dims` dimensions. Any reshape that this needs goes just before `place`."""
    if value(tokens).dim() == dims:
        return tokens
    return insert_call(
        place, torch.ops.aten.reshape.default, (tokens, [*[1] * (dims - 2), -1, value(tokens).shape[-1]])
    )


def replace(old: fx.Node, tokens: fx.Node) -> None:
    """Replace the node `old` by the matrix `tokens`, reshaped to the rank of `old`."""
    old.replace_all_uses_with(reshaped(old, tokens, value(old).dim()))
    erase(old)


def replace_call(old: fx.Node, target: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Replace the node `old` by a call of `target`, which has results of the same shapes."""
    old.replace_all_uses_with(insert_call(old, target, arguments))
    erase(old)


def erase(*nodes: fx.Node) -> None:
    """Remove nodes that nothing reads from their graph."""
    for node in nodes:
        node.graph.erase_node(node)


def drop_views(graph: fx.Graph) -> None:
    """Remove views that bring a result of our ops back to its own shape, so that the next op reads it directly."""
    for view in reversed([each for each in graph.nodes if each.target in VIEWS]):
        if is_ours(base := base_of(view)) and same_shape(view, base):
            view.replace_all_uses_with(base)
        if not view.users:
            erase(view)


def _namespace(node: fx.Node) -> str | None:
    made_by = node.all_input_nodes[0] if node.target is operator.getitem else node
    return getattr(made_by.target, "namespace", None)


def traced(place: fx.Node, function: Callable[..., Any], inputs: list[Any]) -> Any:
    """Trace a call of `function`, insert its ops just before `place`, and return the nodes of its results."""
    with value(inputs[0]).fake_mode:
        graph = fwd_only(lambda *given: function(*given), [value(each) for each in inputs]).graph
    with place.graph.inserting_before(place):
        return place.graph.graph_copy(graph, dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True)))
