"""What a sweep is asked to tune."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .errors import InputError
from .families import Adapters
from .keys import DIMENSIONS, WeightKey, canonical_dims
from .ops import Op, dims_fault, gated_op, lora_op, shape_fault

EXPERTS = "experts"
FEWER_EXPERTS = "experts of the last ranks"
"""The label of the same layers on the ranks that hold one expert fewer. No rank runs both."""
HEAD = "head"
LATENT_KV = "kv_b"
"""Labels of layers that do not see every token: the head in prefill, and latent attention's in decode."""
_EXPERTS_WITH_LORA = "the plugin leaves experts to the engine when they can have LoRA adapters"
_LORA_SLICES = {"qkv": 3, "gate_up": 2, "qkv_a": 2, "qkv_z": 4, "b_a": 2}
_ONE_SLICE = (
    "only --model says which weights are fused, so these get one slice of adapters; "
    "in an engine, qkv needs a LoRA op with lora_slices=3, and gate-up with lora_slices=2"
)


@dataclass(frozen=True, slots=True)
class Shape:
    """One weight in one op. In a `moe` op, it is a whole layer of experts."""

    op: Op
    n: int
    k: int
    m: int | None = None
    """None stands for every M."""
    count: int = 1
    """How often it occurs: calls in a log, or layers in a model."""
    label: str = ""
    """Such as "qkv" or "down"."""
    experts: int | None = None
    """For a layer of experts or one expert's weight, how many experts of each layer this rank holds."""
    top_k: int | None = None
    """How many of all the experts each token goes to."""
    m_max: int | None = None
    """Where `m` is None, the most that it is ever called with."""
    global_experts: int | None = None
    """With expert parallelism, how many experts all ranks hold."""
    not_served: str = ""
    """Why no row can serve it, where its op and sizes do not tell."""
    engine: str | None = None
    """Names an engine where that engine's own kernel for experts is to be tuned, and not ours."""
    chained: int | None = None
    """1 where it is to be timed as an engine runs it with fusion."""
    loras: int | None = None
    lora_rank: int | None = None
    lora_slices: int | None = None
    """These three are a LoRA op's `Adapters`."""
    takes_adapters: bool = True
    """False where the engine gives the layer no LoRA slots, since no adapter targets it."""
    dynamic_scales: bool = False
    """For experts in per-tensor FP8: True where the checkpoint has no fixed input scales."""

    @property
    def weight(self) -> WeightKey:
        """One expert's weight has the key of any other matrix."""
        dims = canonical_dims(
            {name: getattr(self, name) for name in (_ALL_DIMENSIONS if self.op.has_experts else _DENSE_DIMENSIONS)}
        )
        return WeightKey(self.op, self.n, self.k, dims=dims)

    @property
    def is_one_expert(self) -> bool:
        return bool(self.experts) and not self.op.has_experts

    @property
    def is_gate_up(self) -> bool:
        return "gate_up" in self.label and not self.experts

    def to_json(self) -> dict[str, Any]:
        return {
            "op": self.op.value,
            "n": self.n,
            "k": self.k,
            **({} if self.m is None else {"m": self.m}),
            "count": self.count,
            **{name: value for name in _OPTIONAL if (value := getattr(self, name))},
        }


_ALL_DIMENSIONS = DIMENSIONS.keys() - {"fallback"}  # only rows have that one
_DENSE_DIMENSIONS = ("chained", *Adapters._fields)
_OPTIONAL = (
    "label",
    "experts",
    "top_k",
    "global_experts",
    "m_max",
    "not_served",
    "engine",
    "dynamic_scales",
    *_DENSE_DIMENSIONS,
)


class OtherFormat(NamedTuple):
    """A weight in a number format that is not served. It cannot be tuned, but it is part of a step's time."""

    shape: Shape
    """With a 16-bit op in place of its own."""
    name: str
    bits: int


@dataclass(frozen=True)
class Workload:
    name: str
    """The table that its sweeps merge into by default."""
    shapes: tuple[Shape, ...]
    skipped: Mapping[str, int] = field(default_factory=dict)
    """How many entries cannot be tuned, by cause."""
    notes: tuple[str, ...] = ()
    """What the user should know of it, such as a guess."""
    engine: str | None = None
    """The engine whose calls these are."""
    tp: int = 1
    """The tensor-parallel ranks, of which these are one's shapes."""
    data_parallel: bool = False
    """Whether its experts are spread over more ranks than its attention."""
    other_formats: tuple[OtherFormat, ...] = ()
    """The weights behind those of `skipped` whose sizes are known."""
    engine_only: tuple[Shape, ...] = ()
    """Layers of experts that our kernels cannot run, such as ungated ones. The engine's own can still be tuned."""
    without_adapters: tuple[Shape, ...] = ()
    """With adapters, the shapes for a GPU where the engine keeps its own LoRA kernels."""


def distinct(shapes: Iterable[Shape], engine: str | None = None) -> tuple[Shape, ...]:
    """Each weight and M once, in order of first sight, with counts added and labels joined.

    An engine runs experts in a kernel of their own, so there they stay apart from dense layers.
    """
    found: dict[tuple[object, ...], Shape] = {}
    for shape in shapes:
        key = (shape.weight, shape.m, engine and shape.experts, shape.not_served, shape.takes_adapters)
        if earlier := found.get(key):
            label = ", ".join(filter(None, dict.fromkeys((*earlier.label.split(", "), shape.label))))
            shape = replace(earlier if earlier.experts else shape, count=earlier.count + shape.count, label=label)
        found[key] = shape
    return tuple(found.values())


def engine_only_note(layer: Shape) -> str:
    """Return what the user should know of tuning one of `Workload.engine_only`."""
    return (
        f"{layer.not_served}. The engine's own kernel is timed on a plain gated layer of their size, "
        "and uses the rows only through exported files"
    )


def untunable_reason(shape: Shape) -> str | None:
    """Why neither torch nor a kernel of ours can run it."""
    return shape.not_served or dims_fault(shape.op, shape.weight.dims) or shape_fault(shape.op, shape.n, shape.k)


def tunable(workload: Workload) -> Workload:
    """Without the shapes that no row could serve."""
    skipped, shapes = Counter(workload.skipped), []
    for shape in workload.shapes:
        if reason := untunable_reason(shape):
            skipped[reason] += shape.count
        elif shape.is_one_expert and workload.engine:
            skipped[f"{workload.engine} runs experts in its fused MoE kernel"] += shape.count
        else:
            shapes.append(shape)
    if not shapes:
        causes = "; ".join(f"{count}: {cause}" for cause, count in skipped.most_common(5))
        raise InputError(f"nothing in this workload can be tuned ({causes})")
    return replace(workload, shapes=tuple(shapes), skipped=skipped)


def with_fusion(workload: Workload) -> Workload:
    """As an engine calls it with fusion: each dense weight chained, and each gate-up as a gated op too."""
    dense = [each for each in workload.shapes if not each.experts and not each.op.has_experts and not each.op.is_mx]
    if not dense:
        raise InputError("--fusion needs a dense weight in 16 bits or FP8")
    gated = (replace(each, op=op) for each in dense if each.is_gate_up and (op := gated_op(each.op)))
    return replace(workload, shapes=distinct((replace(each, chained=1) for each in (*dense, *gated)), workload.engine))


def with_adapters(workload: Workload, adapters: Adapters) -> Workload:
    """Each dense weight but the head becomes a LoRA product, with a slice for each part that an engine fuses."""
    shapes, unnamed = [], False
    plain = tuple(_beside_adapters(shape, workload.engine) for shape in workload.shapes)
    for shape in plain:
        op = shape.op if shape.op.is_lora else lora_op(shape.op)
        if shape.experts or shape.label == HEAD or not shape.takes_adapters or not op:
            shapes.append(replace(shape, takes_adapters=True))
            continue
        unnamed |= not (shape.label or shape.op.is_lora)
        labels = shape.label.split(", ")
        for at, label in enumerate(labels):
            layer = replace(shape, label=label, count=(shape.count + at) // len(labels))
            if not shape.op.is_lora and _engine_runs_adapters(layer, workload):
                shapes.append(layer)
            elif not (shape.m and label):  # a model names an M only for another form of scales, which rows share
                dims = adapters._replace(lora_slices=_LORA_SLICES.get(label.rpartition(" ")[2], 1)).dims
                shapes.append(replace(layer, op=op, chained=None, **dict(dims)))
    if not any(
        (shape.op.is_lora or lora_op(shape.op)) and not shape.experts and shape.label != HEAD for shape in plain
    ):
        raise InputError("adapters need a dense weight in 16 bits or FP8")
    if not workload.engine and all(shape.label for shape in shapes):
        shapes = list(dict.fromkeys(shapes))  # a model lists a layer in each form of scales, and those share an op
    notes = workload.notes + (_ONE_SLICE,) * unnamed
    return replace(workload, shapes=distinct(shapes, workload.engine), notes=notes, without_adapters=plain)


def _beside_adapters(shape: Shape, engine: str | None) -> Shape:
    """Mark a layer of experts as not served if the engine gives it LoRA slots."""
    stays = engine and shape.op.is_moe and shape.takes_adapters
    return replace(shape, not_served=_EXPERTS_WITH_LORA) if stays else shape


def _engine_runs_adapters(layer: Shape, workload: Workload) -> bool:
    """Whether the plugin leaves this layer's adapters to the engine, and so sees only its plain product."""
    label = layer.label
    if workload.engine and label in ("mamba in", "indexer k_weights"):
        return True
    kind = label.rpartition(" ")[2]
    is_replicated, is_summed = kind in ("router", "qkv_a"), workload.tp > 1 and kind in ("o", "down", "out")
    return workload.engine == "sglang" and (is_replicated or is_summed or layer.op is Op.FP8_TENSOR)


def weights_only(workload: Workload) -> Workload:
    """Its weights, without the values of M that it names."""
    return replace(workload, shapes=distinct((replace(shape, m=None) for shape in workload.shapes), workload.engine))
