"""Compiler passes that fuse neighbouring norms, activations, quantization and GEMMs. They match ops, not models."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from ...backends.activations import Activation
from ...backends.elementwise.program import ElementwiseSpec
from ...backends.quantization import ScaleMode
from ...ops.elementwise import StepOperands, elementwise_fallback
from ...ops.library import TORCH_OPS
from ...tensors.layouts import HALF_OPS
from ..gemm_ops import INT4_GEMMS, SCALED_GEMMS
from . import fx_nodes, gated_op
from .elementwise_ops import NOT_QUANTIZED, quantization_from
from .fx_nodes import arguments_of, calls_of, erase, insert_call, replace, replace_call, reshaped, value

_STEP, _LINEAR = TORCH_OPS.engine_step.default, TORCH_OPS.engine_linear.default
_ADD_NORM, _ADD = TORCH_OPS.engine_add_norm.default, torch.ops.aten.add.Tensor
_QUANTIZATION_ARGS = len(NOT_QUANTIZED)


def fuse_steps(graph: fx.Graph, norms: Collection[Any]) -> None:
    """Run all fusion passes on a graph.

    `norms` are the engine's RMS norm ops, with vLLM's argument names. One with a residual returns the sum second.
    """
    _flatten_gemms(graph)
    _replace_norms(graph, norms)
    fx_nodes.drop_views(graph)
    _fuse_quantization(graph)
    _fuse_gated_gemms(graph)
    _decompose_quantization(graph)
    _pair_residual_adds(graph)
    _mark_gemm_inputs(graph)


def decompose_steps(graph: fx.Graph) -> None:
    """Replace our activation, quantization and 16-bit GEMM ops by torch's, as in a graph without the plugin."""
    for node in calls_of(graph, _STEP):
        _decompose(node)
    for node in calls_of(graph, _LINEAR):
        replace(node, fx_nodes.traced(node, functional.linear, [each for each in node.args if each is not None]))


def quantizes_blocks(graph: fx.Graph) -> bool:
    """Return whether the graph computes block scales. The engine's kernel for that costs as much to launch as ours."""
    return any(_scale_mode(each) == ScaleMode.GROUP for each in calls_of(graph, _STEP))


def _half_input_gemms() -> list[Any]:
    """Return our plain GEMM ops whose input is not quantized. That input may have any rank."""
    return [_LINEAR, *(each.overload for each in INT4_GEMMS.values())]


def _flatten_gemms(graph: fx.Graph) -> None:
    """Give each GEMM on a batch of one 16-bit matrix a two-dimensional input."""
    for node in [each for gemm in _half_input_gemms() for each in calls_of(graph, gemm)]:
        x, *others = node.args
        if value(x).dim() > 2 and fx_nodes.is_token_matrix(x):
            replace(node, insert_call(node, node.target, (reshaped(node, x), *others)))


def _replace_norms(graph: fx.Graph, norms: Collection[Any]) -> None:
    """Replace the engine's RMS norms, and the residual adds before them, by our op.

    A norm over heads or of a slice stays with Inductor, which fuses it with the rotary embedding. So does a norm after
    an add that we cannot take over: Inductor fuses the two, and need not round the sum to 16 bits.
    """
    for node in [each for each in graph.nodes if each.target in norms]:
        given = arguments_of(node)
        x, residual, weight = given["x"], given.get("x_residual"), given["weight"]
        if weight is None or given.get("variance_size") is not None or not _suits_norm(x, residual, weight):
            continue
        if residual is not None:
            first, readers = node, [(each, each.args[1]) for each in node.users]
        elif _is_residual_add(x) and weight.op == "placeholder":
            # The fused op goes where the add was, since the sum may be read before the norm.
            first, readers, (x, residual) = x, [(node, 0), (x, 1)], x.args
        elif any(map(fx_nodes.is_ours, fx_nodes.readers_of(node))) and fx_nodes.base_of(x).target is not _ADD:
            first, readers = node, [(node, 0)]
        else:
            continue
        operands = (reshaped(first, x), residual and reshaped(first, residual), weight, given["epsilon"])
        fused = insert_call(first, _STEP, (*operands, None, *NOT_QUANTIZED))
        for reader, index in readers:
            replace(reader, insert_call(reader, operator.getitem, (fused, index)))
        if given.get("x_residual") is not None:
            erase(node)


def _fuse_quantization(graph: fx.Graph) -> None:
    """Fuse quantization into the norm or gated activation before it, if nothing else reads that one's result.

    Like vLLM's own fused kernels, the fused op does not round scales to powers of two, which would add to the error.
    """
    for node in _quantization_only_steps(graph):
        x = node.args[0]
        if x.target is not operator.getitem or len(x.users) > 1:
            continue
        before, index = x.args
        if before.target is not _STEP or index or _scale_mode(before) != ScaleMode.NONE:
            continue
        scales, _, padding, scale = node.args[-_QUANTIZATION_ARGS:]
        spec = ElementwiseSpec(norm=arguments_of(before)["weight"] is not None, quantization=quantization_from(scales))
        if not _has_kernel(spec, x) or sum(user.args[1] == 0 for user in before.users) > 1:
            continue
        if scale is not None and scale.op != "placeholder":
            continue
        # The fused op goes where the first step was, since the residual sum may be read before the second.
        fused = insert_call(before, _STEP, (*before.args[:-_QUANTIZATION_ARGS], scales, False, padding, scale))
        node.replace_all_uses_with(fused)
        erase(node, x)
        for total in list(before.users):
            total.args = (fused, len(value(fused)) - 1)
        erase(before)


def _fuse_gated_gemms(graph: fx.Graph) -> None:
    """Fuse each of our GEMMs with the gated activation after it, if nothing else reads the GEMM's result."""
    for node in calls_of(graph, _STEP):
        x, _, _, _, activation, *quantization = node.args
        if not activation or len(x.users) > 1:
            continue
        name, operands = getattr(x.target, "_opname", None), x.args
        if x.target is _LINEAR:
            operands = (*operands[:2], None, None, value(x).dtype, operands[2])
        if x.target is _LINEAR or name in SCALED_GEMMS:
            replace_call(node, gated_op.GATED.overload, (name, *operands, activation, *quantization))
        elif name in INT4_GEMMS and _scale_mode(node) == ScaleMode.NONE:
            replace_call(node, gated_op.GATED_INT4.overload, (name, *operands, activation))
        else:
            continue
        erase(x)


def _decompose_quantization(graph: fx.Graph) -> None:
    """Leave quantization to Inductor where it can fuse that into its own norm or activation kernel.

    Block scales stay ours, since the engine would launch a separate kernel for them too.
    """
    for node in _quantization_only_steps(graph):
        if _scale_mode(node) != ScaleMode.GROUP and fx_nodes.is_generated(node.args[0]):
            _decompose(node)


def _decompose(step: Any) -> None:
    """Replace an elementwise step that has no norm by torch's ops."""
    x, *_, activation, scales, _, _, scale = step.args
    spec = ElementwiseSpec(activation=activation and Activation(activation), quantization=quantization_from(scales))

    def by_torch(x: torch.Tensor, scale: torch.Tensor | None = None) -> list[torch.Tensor]:
        return elementwise_fallback(spec, StepOperands(x, scale=scale))

    results = fx_nodes.traced(step, by_torch, [x] if scale is None else [x, scale])
    for reader in list(step.users):
        replace(reader, results[reader.args[1]])
    erase(step)


def _pair_residual_adds(graph: fx.Graph) -> None:
    """Do not store a residual sum that only the next norm reads. That norm adds all three terms instead.

    The residual is then rounded to 16 bits once in a layer, as in Inductor's code, with no more memory traffic.
    """
    for first in calls_of(graph, _STEP):
        if first._erased or arguments_of(first)["residual"] is None:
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
    """Set `feeds_gemm` in each elementwise step whose result only our GEMMs read."""
    gemms = {*_half_input_gemms(), gated_op.GATED.overload, gated_op.GATED_INT4.overload}
    gemms.update(getattr(TORCH_OPS, name).default for name in SCALED_GEMMS)
    for step in [each for each in graph.nodes if each.target in (_STEP, _ADD_NORM)]:
        readers = [reader for result in step.users if result.args[1] == 0 for reader in fx_nodes.readers_of(result)]
        if readers and all(reader.target in gemms for reader in readers):
            replace_call(step, step.target, (*step.args, True))


def _as_add_norm(step: fx.Node, *terms: Any, drops_sum: bool) -> None:
    """Replace a norm by `engine_add_norm`, which adds these `terms`."""
    replace_call(step, _ADD_NORM, (*terms, *step.args[2:4], drops_sum, *step.args[-_QUANTIZATION_ARGS:]))


def _quantization_only_steps(graph: fx.Graph) -> list[Any]:
    steps = ((each, arguments_of(each)) for each in calls_of(graph, _STEP))
    return [step for step, given in steps if given["weight"] is None and not given["activation"]]


def _scale_mode(step: fx.Node) -> ScaleMode:
    return ScaleMode(arguments_of(step)["scales"])


def _has_kernel(spec: ElementwiseSpec, x: fx.Node) -> bool:
    width = value(x).shape[-1]
    return isinstance(width, int) and spec.fits(width)


def _suits_norm(x: fx.Node, residual: fx.Node | None, weight: fx.Node) -> bool:
    """Return whether our norm kernel takes these operands."""
    dtype = value(x).dtype
    alike = (value(weight).dtype, value(weight).dim()) == (dtype, 1) and (residual is None or _are_alike(x, residual))
    return alike and fx_nodes.is_token_matrix(x) and dtype in HALF_OPS and _has_kernel(ElementwiseSpec(norm=True), x)


def _are_alike(one: fx.Node, other: fx.Node) -> bool:
    return value(one).dtype == value(other).dtype and fx_nodes.same_shape(one, other)


def _is_residual_add(node: fx.Node) -> bool:
    """Return whether a node adds two alike tensors, in a kernel that Inductor could not fuse with their producers."""
    terms = node.all_input_nodes if node.target is _ADD and not node.kwargs else []
    return len(terms) == 2 and all(_are_alike(node, each) and not fx_nodes.is_generated(each) for each in terms)
