"""A checkpoint's experts as whole layers, which is how engines and `dispatch.moe` run them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..families import MOE, Routing
from ..families.moe import SWIZZLED_MULTIPLE, TILED_K_MULTIPLE, TILED_N_MULTIPLE
from ..ops import Op, ops_of, shape_fault
from ..workload import EXPERTS, FEWER_EXPERTS, Shape
from .config import ModelConfig
from .quantisation import WHOLE_CHANNEL, CheckpointFormat
from .roles import LinearLayer
from .sharding import Ranks
from .shared_experts import fused_shared_experts

_GATED = ({"expert gate", "expert up", "expert down"}, {"expert gate_up", "expert down"})
_ACTIVATIONS = ("silu", "swish", "swiglu", "gelu", "gelu_new", "gelu_tanh", "gelu_pytorch_tanh")
_UNGATED = {"expert up", "expert down"}


class ExpertLayer(NamedTuple):
    """The experts of one decoder layer."""

    shapes: tuple[Shape, ...]
    """A shape for each number of experts that a rank may hold. With a fault, only the engine's kernel runs them."""
    fault: str
    """Why our kernels cannot run the layer, or an empty text."""
    layers: Sequence[LinearLayer]
    """The weights that an engine runs in its MoE kernel."""


def moe_op(form: CheckpointFormat) -> Op | None:
    """Return the MoE op for experts in a checkpoint format, or None. Engines keep experts' weight scales as stored."""
    wanted = [op.weight_format.precise or op.weight_format for op in form.own[:1]]
    return next((op for op in ops_of(MOE) if (op.weight_format.precise or op.weight_format) in wanted), None)


def with_served_mxfp4(layers: Sequence[LinearLayer], config: ModelConfig, engine: str | None) -> list[LinearLayer]:
    """Return the layers with an op for gpt-oss's MXFP4 experts in an engine, whose plugin serves no other MX weight.

    Unless --op names a layout, it is that of the engine's newest release.
    """

    def as_served(layer: LinearLayer) -> LinearLayer:
        if not (engine and config.kind == "gpt_oss" and layer.weight.experts and _is_mxfp4(moe_op(layer.format))):
            return layer
        is_marlins = engine == "sglang" and layer.format.own == (Op.MXFP4,)
        form = layer.format._replace(own=(Op.MOE_MXFP4_MARLIN,)) if is_marlins else layer.format
        return layer._replace(format=form, ops=form.own)

    def is_left_out(layer: LinearLayer) -> bool:
        """Return whether --op names MXFP4 experts, and this weight is not theirs."""
        return not layer.weight.experts and any(op.is_moe and op.is_mx for op in layer.format.own)

    return [as_served(layer) for layer in layers if not is_left_out(layer)]


def _is_mxfp4(op: Op | None) -> bool:
    return op is not None and op.is_mx


def expert_layers(layers: Sequence[LinearLayer], ranks: Ranks) -> Iterator[ExpertLayer]:
    """Yield each decoder layer's experts, once for each op."""
    by_parent: dict[str, list[LinearLayer]] = defaultdict(list)
    for layer in layers:
        if layer.ops and Op.GROUPED_BF16 not in layer.ops:
            by_parent[layer.weight.name.rpartition(".")[0]].append(layer)
    is_gpt_oss, clamps = ranks.config.kind == "gpt_oss", _clamps(ranks.config)
    for parent, siblings in by_parent.items():
        by_op: dict[Op | None, list[LinearLayer]] = defaultdict(list)
        for layer in (layer for layer in siblings if layer.weight.experts):
            op = moe_op(layer.format)
            by_op[None if _is_mxfp4(op) and not is_gpt_oss else op].append(layer)
        labels = {layer.role.label for parts in by_op.values() for layer in parts}
        gated = labels in _GATED
        block = parent.rpartition(".")[0]
        shared = by_parent.get(f"{block}.shared_experts") or by_parent.get(f"{block}.shared_expert", [])
        for op, parts in by_op.items():
            is_clamped = not _is_mxfp4(op) and _is_clamped(clamps, parts[0].weight.layer)
            fault = (
                _config_fault(ranks.config, op)
                or "their SwiGLU is clamped" * is_clamped
                or _weights_fault(op, parts, gated)
            )
            is_whole = {layer.role.label for layer in parts} == labels and (gated or labels == _UNGATED)
            if op and is_whole and ranks.config.top_k:
                yield _expert_layer(op, parts, _in_format_of(op, shared), ranks, fault)
            else:
                yield ExpertLayer((), fault or "their weights are in different formats", parts)


def _in_format_of(op: Op, shared: Sequence[LinearLayer]) -> list[LinearLayer]:
    """Return a shared expert's layers in the format of `op`, or none if any of its weights lacks that format.

    With several `--op`s, each weight has one layer for each of them.
    """
    alike = [layer for layer in shared if moe_op(layer.format) is op]
    return alike if {layer.weight.name for layer in alike} == {layer.weight.name for layer in shared} else []


def _expert_layer(op: Op, parts: list[LinearLayer], shared: list[LinearLayer], ranks: Ranks, fault: str) -> ExpertLayer:
    down = next(layer for layer in parts if layer.role.label == "expert down")
    (hidden,), width = ranks.share(down.weight, down.role, (op,))
    if op.is_mx:  # as the engines pad each rank's share
        n_multiple, k_multiple = (
            (SWIZZLED_MULTIPLE, 1) if op.has_swizzled_experts else (TILED_N_MULTIPLE, TILED_K_MULTIPLE)
        )
        width, hidden = width + -width % n_multiple, hidden + -hidden % k_multiple
    shared_width = next((each.weight.k for each in shared if each.role.label == "shared expert down"), 0)
    joined = fused_shared_experts(ranks, shared_width, down.weight.k)
    top_k, total = (ranks.config.top_k or 0) + joined, down.weight.experts + ranks.redundant_experts + joined
    routings = [Routing(held + joined, top_k, total) for held in ranks.held(down.weight.experts)]
    if routings[0].fault:
        return ExpertLayer((), routings[0].fault, parts)
    labelled = zip(routings, (EXPERTS, FEWER_EXPERTS), strict=False)
    if op.is_int4 and (int4_fault := _int4_fault(op, parts, width, hidden, ranks.engine)):
        return ExpertLayer((), fault or int4_fault, parts)
    grouping = down.format.dims if op.is_int4 else ()
    shapes = tuple(Shape(op, width, hidden, label=label, **dict(each.dims_with(grouping))) for each, label in labelled)
    return ExpertLayer(shapes, fault, parts + shared if joined else parts)


def _int4_fault(op: Op, parts: Sequence[LinearLayer], n: int, k: int, engine: str | None) -> str | None:
    """Return why our kernels cannot run a layer of int4 experts, or cannot read it as the engine keeps it."""
    if len({layer.format.dims for layer in parts}) > 1:
        return "their weights are grouped in different ways"
    if engine and any(layer.format.group_size == WHOLE_CHANNEL for layer in parts):
        return "they have one scale for each channel"
    in_marlin = engine == "sglang" or (engine and any(layer.format.marlin_experts for layer in parts))
    if in_marlin and parts[0].format.group_size == n:
        return "w2 has one scale for each channel, which Marlin keeps in another order"
    return shape_fault(op, n, k)


def _weights_fault(op: Op | None, parts: Sequence[LinearLayer], gated: bool) -> str:
    if op is None:
        return f"they are in {parts[0].format.name}"
    if {layer.role.label for layer in parts} in _GATED:
        return ""
    return "their weights are in different formats" if gated else "they have no gate"


def _config_fault(config: ModelConfig, op: Op | None) -> str:
    if config.kind == "gpt_oss" and not _is_mxfp4(op):
        return "they have biases and a clamped SwiGLU, and are not in MXFP4"
    activation = config.fields.get("hidden_activation") or config.fields.get("hidden_act") or "silu"
    if str(activation).lower() not in _ACTIVATIONS:
        return f"their activation is {activation!r:.40}"
    return "" if config.top_k else "the config has no num_experts_per_tok"


def _clamps(config: ModelConfig) -> set[int | None]:
    """Return the numbers of the layers whose routed experts have a SwiGLU limit, with None for every layer."""
    layers = set[int | None]()
    for name, limits in config.fields.items():
        if limits and "swiglu_limit" in name and "share" not in name:
            layers |= {at for at, limit in enumerate(limits) if limit} if isinstance(limits, list) else {None}
    return layers


def _is_clamped(clamps: set[int | None], layer: int | None) -> bool:
    return bool(clamps) if layer is None else not clamps.isdisjoint((layer, None))
