"""The GEMMs that one rank runs: a checkpoint's weights, fused and split as engines do it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..errors import InputError
from ..keys import ENGINES
from ..ops import HALF_OPS, MAX_DIMENSION, Op
from ..plugin_support import in_engine_layout
from ..table import name_from
from ..workload import OtherFormat, Shape, Workload, distinct
from . import architectures
from .config import MissingSizeError, ModelConfig, StoredWeight
from .engine_layers import fuses_gate, router_fault, takes_adapters
from .experts import expert_layers, with_served_mxfp4
from .presets import Preset
from .quantisation import ON_LOAD, CheckpointFormat, checkpoint_formats, format_for_op, half_op, with_activations
from .roles import LinearLayer, role_of
from .sharding import Ranks, SplitError, check_expert_ranks

_USUAL_RANKS = (1, 2, 4, 8, 16, 32)

_MOST_REQUESTS = 1024
"""An engine's default limit on the requests in one step. Its output head gets one token of each."""


@dataclass(frozen=True)
class Serving:
    """How a model is served."""

    tp: int | None = None
    ep: int | None = None
    engine: str | None = None
    ops: Sequence[Op] = ()
    """Ops to use in place of the checkpoint's own."""
    unfused: bool = False
    each_expert: bool = True
    """With no engine, whether to list an expert's weights as dense GEMMs too, for callers that loop over them."""
    quantization: str | None = None
    """The format that the engine gives a 16-bit checkpoint as it loads."""
    redundant_experts: int = 0
    """The copies of experts that the engine's load balancer adds to each layer."""
    lora_targets: Collection[str] | None = None
    """The only modules that the engine gives LoRA slots. None stands for all."""

    def __post_init__(self) -> None:
        for option, ranks in (("--tp", self.tp), ("--ep", self.ep)):
            if ranks is not None and ranks < 1:
                raise InputError(f"{option} must be 1 or more, not {ranks}")
        if self.redundant_experts < 0:
            raise InputError(f"--redundant-experts must be 0 or more, not {self.redundant_experts}")
        if self.unfused and (whole := next((op for op in self.ops if op.is_moe), None)):
            raise InputError(f"--unfused does not go with --op {whole}, which is a whole layer")
        if self.quantization not in (None, *ON_LOAD):
            raise InputError(f"--quantization takes {', '.join(ON_LOAD)}, not {self.quantization!r:.40}")
        if self.quantization and self.ops:
            raise InputError("--quantization does not go with --op, since each chooses the ops")
        if self.engine and self.unfused:
            raise InputError("--unfused does not go with --engine, since engines fuse these layers")


class CheckpointWeights(NamedTuple):
    """A checkpoint's weights, and what is uncertain about them."""

    config: ModelConfig
    weights: Sequence[StoredWeight]
    notes: tuple[str, ...] = ()


def parse_engine(name: str) -> str:
    if (engine := name.strip().lower()) not in ENGINES:
        raise InputError(f"unknown engine {name[:40]!r}; choose from {', '.join(ENGINES)}")
    return engine


def as_called_by(engine: str, workload: Workload) -> Workload:
    """Return a list of shapes with each op replaced by the one that the engine calls for it."""
    skipped, shapes = Counter(workload.skipped), []
    for shape in workload.shapes:
        shapes += [in_engine_layout(replace(shape, op=op), engine) for op in format_for_op(shape.op).ops(engine)]
        if not format_for_op(shape.op).ops(engine):
            skipped[f"{format_for_op(shape.op).name} layers are not served in {engine}"] += shape.count
    return replace(workload, shapes=distinct(shapes, engine), skipped=skipped, engine=engine)


def guess(config: ModelConfig) -> CheckpointWeights:
    """Return the weights of a model of unknown architecture, on the assumption that it is a usual decoder."""
    try:
        weights = architectures.guessed_weights(config)
    except InputError as error:
        raise InputError(f"unknown architecture {config.kind!r}, and {error}; give a list of shapes instead") from None
    note = f"these shapes are a guess: {config.kind!r} is taken for a usual decoder"
    return CheckpointWeights(config, weights, (note,))


def preset_workload(preset: Preset, serving: Serving) -> Workload:
    """Return a preset's workload. With an engine it is a checkpoint's; without one it has every op of its format."""
    ops = serving.ops or (() if serving.engine or serving.quantization else preset.ops)
    serving = replace(serving, tp=serving.tp or preset.tp, ops=ops, each_expert=False)
    return config_workload(preset.name, preset.config, serving)


def config_workload(
    name: str,
    fields: Mapping[str, Any],
    serving: Serving,
    modelopt: Mapping[str, Any] | None = None,
    find: Callable[[ModelConfig], CheckpointWeights] = guess,
) -> Workload:
    """Return one rank's workload for a model's config.json.

    `modelopt` is the checkpoint's hf_quant_config.json. `find` gives the weights of an architecture that this package
    does not describe.
    """
    found = _weights(ModelConfig(fields), find)
    layers, notes = _layers(found, serving, modelopt or {})
    layers = with_served_mxfp4(layers, found.config, serving.engine)
    tp, ep = serving.tp or 1, serving.ep or 1
    needs_experts = ["--ep"] * (ep > 1) + ["--redundant-experts"] * bool(serving.redundant_experts)
    needs_experts += [f"--op {op}" for op in serving.ops if op.has_experts]
    if needs_experts and not any(weight.experts for weight in found.weights):
        raise InputError(f"{needs_experts[0]} goes with a model that has experts")
    try:
        rank = _shapes(found.config, layers, serving, tp, ep)
    except SplitError as error:
        raise InputError(f"{error}; {_advice(found.config, layers, serving, tp)}") from None
    shapes, skipped = rank.shapes, Counter(rank.skipped)
    if not shapes and (gated := next((op for op in serving.ops if op.is_gated), None)):
        raise InputError(f"--op {gated} needs a fused gate-up weight that is not an expert's")
    if serving.engine:
        shapes = tuple(replace(shape, m_max=_MOST_REQUESTS) if shape.label == "head" else shape for shape in shapes)
    if too_large := next((shape for shape in shapes if max(shape.n, shape.k) > MAX_DIMENSION), None):
        raise InputError(f"the {too_large.label} weight has a side above the limit of {MAX_DIMENSION}")
    if unknown := dict.fromkeys(layer.role.label for layer in layers if not layer.role.known):
        notes.append(f"it is a guess that engines run these whole and unfused: {', '.join([*unknown][:12])}")
    if found.config.fields.get("vision_config"):
        skipped["vision tower"] = 1
    for layer in layers:
        if not layer.ops:
            skipped[_format_fault(layer.format, serving.engine)] += layer.weight.experts or 1
    return replace(rank, name=name_from(name), shapes=shapes, skipped=skipped, notes=(*found.notes, *notes))


def _format_fault(form: CheckpointFormat, engine: str | None) -> str:
    return f"{form.name} layers are not served" + f" in {engine}" * bool(form.own)


def _weights(config: ModelConfig, find: Callable[[ModelConfig], CheckpointWeights]) -> CheckpointWeights:
    if model_type := architectures.described_type(config):
        try:
            return CheckpointWeights(*architectures.described_weights(config, model_type))
        except MissingSizeError:
            if not config.is_nested or find is guess:  # a nested config keeps only what differs from its defaults
                raise
    return find(config)


def _layers(
    found: CheckpointWeights, serving: Serving, modelopt: Mapping[str, Any]
) -> tuple[list[LinearLayer], list[str]]:
    """Return each weight with its format and ops, and notes on any guess."""
    engine, roles = serving.engine, [(weight, role_of(weight)) for weight in found.weights]
    if serving.ops:
        forms = [(op, format_for_op(op)) for op in dict.fromkeys(serving.ops)]
        layers = [
            LinearLayer(weight, role, form, form.ops(engine) if engine else (op,))
            for op, form in {(form.ops(engine) if engine else op): (op, form) for op, form in forms}.values()
            for weight, role in roles
            if weight.bits != 0 and (role.quantised or op in HALF_OPS)
        ]
        # SGLang may fuse shared and routed experts, so the shapes of either depend on both.
        return [each for each in layers if _is_wanted(each) or (engine == "sglang" and "expert" in each.role.label)], []
    formats = checkpoint_formats(found.config, modelopt, found.weights)
    if (on_load := ON_LOAD.get(serving.quantization or "")) and formats:
        raise InputError("the checkpoint is already quantised, so leave --quantization out")
    half, note = half_op(found.config, engine, formats is not None)
    layers = []
    for at, (weight, role) in enumerate(roles):
        form = formats[at] if formats and role.quantised and (weight.bits or 0) < 16 else None
        form = on_load if on_load and role.quantised else form
        if weight.bits == 0:
            form = CheckpointFormat(form.name if form else "packed")
        form = with_activations(form, half) if form else format_for_op(half)
        layers.append(LinearLayer(weight, role, form, form.ops(engine)))
    return layers, [note] if note else []


def _is_wanted(layer: LinearLayer) -> bool:
    """Return whether the layer's op applies to it: a gated op only to a dense weight, and an expert op to experts."""
    return not any(op.is_gated if layer.weight.experts else op.has_experts for op in layer.ops)


def _shapes(config: ModelConfig, layers: Sequence[LinearLayer], serving: Serving, tp: int, ep: int) -> Workload:
    """Return one rank's workload, with no name or notes yet. Raises SplitError if the ranks do not divide it."""
    engine = serving.engine
    check_expert_ranks(tp, ep, engine)
    ranks = Ranks(config, tp, ep, engine, not serving.unfused, serving.redundant_experts)
    gemms: dict[object, list[LinearLayer]] = defaultdict(list)
    for layer in filter(_is_wanted, layers):
        fused = not serving.unfused and layer.role.fused
        place = layer.weight.name.rpartition(".")[0] if fused else layer.weight.name
        gemms[place, fused, layer.ops or layer.format, layer.format.dims].append(layer)
    plain = [(parts, shape) for parts in gemms.values() for shape in _gemm_shapes(parts, ranks)]
    whole, engine_only, skipped, served = list[Shape](), list[Shape](), Counter[str](), set[LinearLayer]()
    faults = dict.fromkeys((layer for layer in layers if layer.role.label == "router"), router_fault(config, engine))
    for experts in () if serving.unfused else expert_layers(layers, ranks):
        if not any(_is_wanted(layer) for layer in experts.layers if layer.weight.experts):
            served.update(experts.layers)  # a fused shared expert has no GEMM of its own
            continue
        if not experts.fault:
            adapted = takes_adapters(experts.layers, serving.lora_targets)
            whole += (replace(shape, takes_adapters=adapted) for shape in experts.shapes)
            served.update(experts.layers if engine or not serving.each_expert else ())
            continue
        cause = f"experts are not served as a layer, since {experts.fault}"
        engine_only += (replace(shape, not_served=cause) for shape in experts.shapes)
        if engine and not any(op.is_moe for layer in experts.layers for op in layer.ops):
            faults |= dict.fromkeys(experts.layers, cause)  # they stay listed, since they are part of a step's time
        else:
            skipped[cause] += 1
    shapes = [
        replace(
            in_engine_layout(replace(shape, not_served=faults.get(parts[0]) or shape.not_served), engine),
            takes_adapters=takes_adapters(parts, serving.lora_targets),
            fuses_gate=fuses_gate(parts[0], engine),
        )
        for parts, shape in plain
        if parts[0] not in served and not shape.op.is_moe and (shape.is_gate_up or not shape.op.is_gated)
    ] + whole
    order = {op: at for at, op in enumerate(dict.fromkeys(shape.op for shape in shapes))}
    shapes.sort(key=lambda shape: order[shape.op])
    others = _other_formats([parts for parts in gemms.values() if not parts[0].ops], ranks)
    rank = Workload("", distinct(shapes, engine), skipped, engine=engine, tp=tp, data_parallel=ep > tp)
    return replace(rank, other_formats=others, engine_only=distinct(engine_only, engine))


def _gemm_shapes(parts: Sequence[LinearLayer], ranks: Ranks) -> Iterator[Shape]:
    """Yield one rank's shape, in each op, of the GEMM that these weights are fused into."""
    first = parts[0]
    if not first.ops:
        return
    if [part.role.label for part in parts] == ["q", "k"] and "attention_k_eq_v" in ranks.config.fields:
        parts = [*parts, parts[1]]  # engines load K's weight as V's too
    shares = [ranks.share(part.weight, part.role, part.ops, part.format.group_size) for part in parts]
    n, k = sum(size for share in shares for size in share.parts), shares[0].k
    label = first.role.fused if len(parts) > 1 and first.role.fused else first.role.label
    experts = (held := ranks.held(first.weight.experts))[0]
    stored = first.format.stored_for(k)
    fault = "its last group of scales is short, which the plugins do not read" if stored != first.format else ""
    for op in first.ops:
        grouping: dict[str, Any] = dict(stored.dims if op.weight_format.dimensions else ())
        grouping |= {"not_served": fault} if ranks.engine and op.weight_format.dimensions else {}
        if op.has_experts:  # a grouped GEMM is one call for all of them
            yield from (Shape(op, n, k, None, 1, label, each) for each in held)
        else:
            top_k = ranks.config.top_k if experts else None
            yield Shape(op, n, k, None, experts or 1, label, experts or None, top_k, **grouping)
    if first.format.lone_token and ranks.engine != "sglang" and not experts:
        yield Shape(Op.FP8_TENSOR_FAST, n, k, 1, 1, label)


def _other_formats(gemms: Sequence[Sequence[LinearLayer]], ranks: Ranks) -> tuple[OtherFormat, ...]:
    """Return the shapes of GEMMs that have no op. Packed tensors that only a header describes have no known size."""
    by_format: dict[CheckpointFormat, list[Shape]] = defaultdict(list)
    for parts in (parts for parts in gemms if parts[0].weight.bits != 0):
        by_format[parts[0].format] += _gemm_shapes([part._replace(ops=(Op.BF16,)) for part in parts], ranks)
    return tuple(
        OtherFormat(replace(shape, not_served=_format_fault(form, ranks.engine)), form.name, form.bits)
        for form, shapes in by_format.items()
        for shape in distinct(shapes, ranks.engine)
    )


def _advice(config: ModelConfig, layers: Sequence[LinearLayer], serving: Serving, tp: int) -> str:
    """Return which values of --tp and --ep would divide the model."""

    def works(tp: int, ep: int) -> bool:
        try:
            _shapes(config, layers, serving, tp, ep)
        except SplitError:
            return False
        return True

    sizes = ", ".join(str(each) for each in _USUAL_RANKS if works(each, 1))
    plain = f"--tp {' or '.join(sizes.rsplit(', ', 1))}" + " without --ep" * bool(serving.ep)
    if tp > 1 and any(layer.weight.experts for layer in layers) and works(tp, tp):
        return f"use expert parallelism (--tp {tp} --ep {tp}), or {plain}"
    return f"use {plain}"
