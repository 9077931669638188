"""Rewrites of a functional graph, which make one kernel of neighbouring steps. They go by ops, and know no model."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from ...backends.activations import Activation
from ...backends.elementwise.program import ElementwiseSpec
from ...backends.quantization import Quantization, ScaleMode
from ...ops.elementwise import elementwise_fallback
from ...ops.library import TORCH_OPS
from ...tensors.layouts import HALF_OPS
from ..gemm_ops import SCALED_GEMMS
from . import gated_op
from .elementwise_ops import NOT_QUANTIZED
from .fx_nodes import (
    add,
    base_of,
    drop_views,
    erase,
    is_generated,
    is_ours,
    is_tokens,
    readers_of,
    replace,
    reshaped,
    same_shape,
    traced,
    value,
)

_STEP, _LINEAR = TORCH_OPS.engine_step.default, TORCH_OPS.engine_linear.default
_ADD_NORM, _ADD = TORCH_OPS.engine_add_norm.default, torch.ops.aten.add.Tensor
_ROUNDING = len(NOT_QUANTIZED)


def join_steps(graph: fx.Graph, norms: Collection[Any]) -> None:
    """`norms` are the engine's ops, with vLLM's names for their arguments. One with a residual gives the sum second."""
    _flatten_products(graph)
    _take_norms(graph, norms)
    drop_views(graph)
    _join_quantizing(graph)
    _join_gates(graph)
    _hand_back_quantizing(graph)
    _pair_sums(graph)
    _mark_gemm_inputs(graph)


def hand_back_steps(graph: fx.Graph) -> None:
    """Leave the gates, the quantising and the 16-bit GEMMs to the compiler and torch, as they are without us."""
    for node in list(graph.find_nodes(op="call_function", target=_STEP)):
        _hand_back(node)
    for node in list(graph.find_nodes(op="call_function", target=_LINEAR)):
        replace(node, traced(node, functional.linear, [each for each in node.args if each is not None]))


def quantizes_blocks(graph: fx.Graph) -> bool:
    """Whether a step finds block scales. The engine's kernel for that costs as much to launch as ours."""
    return any(each.args[-_ROUNDING] == ScaleMode.GROUP for each in graph.find_nodes(op="call_function", target=_STEP))


def _flatten_products(graph: fx.Graph) -> None:
    for node in list(graph.find_nodes(op="call_function", target=_LINEAR)):
        x, *others = node.args
        if value(x).dim() > 2 and is_tokens(x):
            replace(node, add(node, _LINEAR, (reshaped(node, x), *others)))


def _take_norms(graph: fx.Graph, norms: Collection[Any]) -> None:
    """A norm over heads, or of a slice, stays with the compiler, which joins it to the rotary embedding.

    So does one after a sum that we cannot take. The compiler makes one kernel of the two, and need not round the sum.
    """
    for node in [each for each in graph.nodes if each.target in norms]:
        given = dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False)) | node.kwargs
        x, residual, weight = given["x"], given.get("x_residual"), given["weight"]
        if weight is None or given.get("variance_size") is not None or not _suits_norm(x, residual, weight):
            continue
        if residual is not None:
            first, readers = node, [(each, each.args[1]) for each in node.users]
        elif _is_residual_add(x) and weight.op == "placeholder":  # it goes there, since the sum may be read early
            first, readers, (x, residual) = x, [(node, 0), (x, 1)], x.args
        elif any(map(is_ours, readers_of(node))) and base_of(x).target is not _ADD:
            first, readers = node, [(node, 0)]
        else:
            continue
        operands = (reshaped(first, x), residual and reshaped(first, residual), weight, given["epsilon"])
        joined = add(first, _STEP, (*operands, None, *NOT_QUANTIZED))
        for reader, index in readers:
            replace(reader, add(reader, operator.getitem, (joined, index)))
        if given.get("x_residual") is not None:
            erase(node)


def _join_quantizing(graph: fx.Graph) -> None:
    """A norm or a gate whose result is only quantised does that itself.

    Like vLLM's own fused kernels, it does not round its scales to powers of two, which would add to the error.
    """
    for node in _only_quantizing(graph):
        x = node.args[0]
        if x.target is not operator.getitem or len(x.users) > 1:
            continue
        before, index = x.args
        if before.target is not _STEP or index or before.args[-_ROUNDING] != ScaleMode.NONE:
            continue
        spec = ElementwiseSpec(
            norm=before.args[2] is not None, quantization=Quantization(ScaleMode(node.args[-_ROUNDING]))
        )
        if not _has_kernel(spec, x) or sum(user.args[1] == 0 for user in before.users) > 1:
            continue
        # It goes where the first step was, since the sum may be read before the second.
        scales, _, padding, scale = node.args[-_ROUNDING:]
        if scale is not None and scale.op != "placeholder":
            continue
        joined = add(before, _STEP, (*before.args[:-_ROUNDING], scales, False, padding, scale))
        node.replace_all_uses_with(joined)
        erase(node, x)
        for total in list(before.users):
            total.args = (joined, len(value(joined)) - 1)
        erase(before)


def _join_gates(graph: fx.Graph) -> None:
    """A product of ours whose result only goes through a gate becomes one op with that step."""
    for node in list(graph.find_nodes(op="call_function", target=_STEP)):
        x, _, _, _, activation, *rounding = node.args
        if not activation or len(x.users) > 1:
            continue
        name, operands = getattr(x.target, "_opname", None), x.args
        if x.target is _LINEAR:
            operands = (*operands[:2], None, None, value(x).dtype, operands[2])
        elif name not in SCALED_GEMMS:
            continue
        node.replace_all_uses_with(add(node, gated_op.GATED.overload, (name, *operands, activation, *rounding)))
        erase(node, x)


def _hand_back_quantizing(graph: fx.Graph) -> None:
    """After a norm or an activation that stays with the compiler, that quantises in the same kernel, as without us.

    The engine has a kernel of its own for block scales, so there ours adds none.
    """
    for node in _only_quantizing(graph):
        if node.args[-_ROUNDING] != ScaleMode.GROUP and is_generated(node.args[0]):
            _hand_back(node)


def _hand_back(step: Any) -> None:
    """Replace a step that has no norm by torch's ops."""
    x, *_, activation, scales, _, _, scale = step.args
    spec = ElementwiseSpec(
        activation=activation and Activation(activation), quantization=Quantization(ScaleMode(scales))
    )

    def plain(x: torch.Tensor, scale: torch.Tensor | None = None) -> list[torch.Tensor]:
        return elementwise_fallback(spec, x, scale, None, 0, None)

    results = traced(step, plain, [x] if scale is None else [x, scale])
    for reader in list(step.users):
        replace(reader, results[reader.args[1]])
    erase(step)


def _pair_sums(graph: fx.Graph) -> None:
    """A sum that only the next norm reads is not stored, and that norm adds all three terms.

    So the residual is rounded once in a layer, as in the compiler's own code, and as many bytes move as with two sums.
    """
    for first in list(graph.find_nodes(op="call_function", target=_STEP)):
        if first._erased or first.args[1] is None:
            continue
        totals = [each for each in first.users if each.args[1] == len(value(first)) - 1]
        if len(totals) != 1 or len(totals[0].users) != 1:
            continue
        (total,), (second,) = totals, totals[0].users
        if second.target is not _STEP:
            continue
        x, residual = second.args[:2]
        if residual is None or x is residual:
            continue
        _as_add_norm(second, residual if x is total else x, *first.args[:2], drops_sum=False)
        erase(total)
        _as_add_norm(first, first.args[0], None, first.args[1], drops_sum=True)


def _mark_gemm_inputs(graph: fx.Graph) -> None:
    """Set `feeds_gemm` in each step whose result only our GEMMs read."""
    gemms = {_LINEAR, gated_op.GATED.overload, *(getattr(TORCH_OPS, name).default for name in SCALED_GEMMS)}
    for step in [each for each in graph.nodes if each.target in (_STEP, _ADD_NORM)]:
        readers = [reader for result in step.users if result.args[1] == 0 for reader in readers_of(result)]
        if readers and all(reader.target in gemms for reader in readers):
            step.replace_all_uses_with(add(step, step.target, (*step.args, True)))
            erase(step)


def _as_add_norm(step: fx.Node, *terms: Any, drops_sum: bool) -> None:
    step.replace_all_uses_with(add(step, _ADD_NORM, (*terms, *step.args[2:4], drops_sum, *step.args[-_ROUNDING:])))
    erase(step)


def _only_quantizing(graph: fx.Graph) -> list[Any]:
    steps = graph.find_nodes(op="call_function", target=_STEP)
    return [each for each in steps if each.args[2] is None and not each.args[4]]


def _has_kernel(spec: ElementwiseSpec, x: fx.Node) -> bool:
    width = value(x).shape[-1]
    return isinstance(width, int) and spec.fits(width)


def _suits_norm(x: fx.Node, residual: fx.Node | None, weight: fx.Node) -> bool:
    dtype = value(x).dtype
    alike = (value(weight).dtype, value(weight).dim()) == (dtype, 1) and (residual is None or _are_alike(x, residual))
    return alike and is_tokens(x) and dtype in HALF_OPS and _has_kernel(ElementwiseSpec(norm=True), x)


def _are_alike(one: fx.Node, other: fx.Node) -> bool:
    return value(one).dtype == value(other).dtype and same_shape(one, other)


def _is_residual_add(node: fx.Node) -> bool:
    """A sum of two tensors that the compiler would give a kernel of its own."""
    terms = node.all_input_nodes if node.target is _ADD and not node.kwargs else []
    return len(terms) == 2 and all(_are_alike(node, each) and not is_generated(each) for each in terms)
