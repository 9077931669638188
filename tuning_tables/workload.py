"""Workloads: the weights, and values of M, that a sweep tunes or an estimate adds up."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .errors import InputError
from .families import Routing
from .keys import DIMENSIONS, WeightKey, canonical_dims
from .ops import Op, dims_fault, gated_op, shape_fault

EXPERTS = "experts"
FEWER_EXPERTS = "experts of the last ranks"
"""The label of the layers of experts on ranks that hold one expert fewer. No rank runs both labels."""
HEAD = "head"
LATENT_KV = "kv_b"
"""Labels of layers that do not see every token: the head in prefill, and latent attention's `kv_b` in decode."""
_OUTPUT_MULTIPLE = 8
"""The rows of a 16-bit output must be a multiple of 16 bytes apart."""


@dataclass(frozen=True, slots=True)
class Shape:
    """One weight in one op, or in a `moe` op a whole layer of experts. It has a field for each dimension of a key."""

    op: Op
    n: int
    k: int
    m: int | None = None
    """The number of tokens. None stands for every M."""
    count: int = 1
    """How often it occurs: as calls in a log, or as layers in a model."""
    label: str = ""
    """The layer's role, such as "qkv" or "down"."""
    experts: int | None = None
    """For a layer of experts or one expert's weight, how many experts of each layer this rank holds."""
    top_k: int | None = None
    """How many experts each token goes to."""
    m_max: int | None = None
    """Where `m` is None, the largest M that it is ever called with."""
    global_experts: int | None = None
    """With expert parallelism, how many experts all ranks hold."""
    not_served: str = ""
    """Why no row can serve it, where its op and sizes do not show that."""
    engine: str | None = None
    """The engine whose own MoE kernel is to be tuned in place of ours."""
    chained: int | None = None
    """1 if it is to be timed as an engine with fusion calls it."""
    loras: int | None = None
    lora_rank: int | None = None
    lora_slices: int | None = None
    """With `loras` and `lora_rank`, a LoRA op's `Adapters`."""
    takes_adapters: bool = True
    """False where the engine gives the layer no LoRA slots, since no adapter targets it."""
    fuses_gate: bool = True
    """False for a gate-up layer that the plugin never runs as a gated op."""
    group_size: int | None = None
    zero_points: int | None = None
    """How an int4 weight is grouped. Without these, it has groups of 128 and no zero points."""

    @property
    def weight(self) -> WeightKey:
        """The shape's key. One expert's weight has the key of a dense weight of its size."""
        names = (name for name in _SHAPE_DIMENSIONS if self.op.family.takes(name) or name not in _OF_LAYER)
        return WeightKey(self.op, self.n, self.k, dims=canonical_dims({name: getattr(self, name) for name in names}))

    @property
    def is_one_expert(self) -> bool:
        """Whether it is one expert's weight, for a caller that loops over the experts."""
        return bool(self.experts) and "experts" not in dict(self.weight.dims)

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


_SHAPE_DIMENSIONS = [name for name in DIMENSIONS if name != "fallback"]  # only rows have that one
_OF_LAYER = (*Routing._fields, "engine")
"""Fields that one expert's weight may have, to describe its layer, without their being part of its key."""
_OPTIONAL = ("label", "m_max", "not_served", *_SHAPE_DIMENSIONS)


class OtherFormat(NamedTuple):
    """A weight in a number format that is not served. It cannot be tuned, but it is part of a step's time."""

    shape: Shape
    """The weight's shape, with a 16-bit op in place of the format that it really has."""
    name: str
    bits: int


@dataclass(frozen=True)
class Workload:
    """The shapes of one rank of a model, or of a list of calls."""

    name: str
    """The table that its sweeps merge into by default."""
    shapes: tuple[Shape, ...]
    skipped: Mapping[str, int] = field(default_factory=dict)
    """How many entries cannot be tuned, by cause."""
    notes: tuple[str, ...] = ()
    """What the user should know about it, such as that its shapes are a guess."""
    engine: str | None = None
    """The engine whose calls these are."""
    tp: int = 1
    """The number of tensor-parallel ranks. The shapes are those of one rank."""
    data_parallel: bool = False
    """Whether its experts are spread over more ranks than its attention."""
    other_formats: tuple[OtherFormat, ...] = ()
    """The skipped weights whose sizes are known, so that an estimate can count their time."""
    engine_only: tuple[Shape, ...] = ()
    """Layers of experts that our kernels cannot run, such as ungated ones. The engine's own can still be tuned."""
    without_adapters: tuple[Shape, ...] = ()
    """With adapters, the shapes for a GPU where the engine keeps its own LoRA kernels."""


def distinct(shapes: Iterable[Shape], engine: str | None = None) -> tuple[Shape, ...]:
    """Return each weight and M once, in order of first sight, with counts added and labels joined.

    An engine runs experts in a kernel of their own, so with `engine` they stay apart from dense layers.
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
    """Return why no row could serve a shape, or None."""
    fault = shape.not_served or dims_fault(shape.op, shape.weight.dims) or shape_fault(shape.op, shape.n, shape.k)
    is_ragged = shape.n % _OUTPUT_MULTIPLE and not shape.experts
    return fault or (f"a call can hit only where N is a multiple of {_OUTPUT_MULTIPLE}" if is_ragged else None)


def tunable(workload: Workload) -> Workload:
    """Return the workload with the shapes that no row could serve moved to `skipped`."""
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
    """Return the workload as an engine with fusion calls it: dense weights chained, and gate-up also as a gated op."""
    if not (shapes := fused_shapes(workload.shapes)):
        raise InputError("--fusion needs a dense weight in 16 bits or FP8, or in int4")
    return replace(workload, shapes=distinct(shapes, workload.engine))


def is_chainable(shape: Shape) -> bool:
    """Return whether an engine with fusion chains the calls of this weight."""
    scales_come_late = shape.op.is_weight_only and not shape.op.weight_format.repacked
    return shape.op.family.takes("chained") and not (shape.experts or scales_come_late)


def fused_shapes(shapes: Iterable[Shape]) -> list[Shape]:
    """Return the chainable shapes as chained ones, followed by the gated op of each gate-up among them."""
    chained = [replace(each, chained=1) for each in shapes if is_chainable(each)]
    gate_ups = (each for each in chained if each.is_gate_up and each.fuses_gate and not untunable_reason(each))
    return chained + [replace(each, op=op) for each in gate_ups if (op := gated_op(each.op))]


def ops_to_tune(op: Op) -> tuple[Op, ...]:
    """Return the ops that a miss of this op needs rows in. A gated row must beat its plain GEMM's, so it needs both."""
    return (op.dense, op) if op is gated_op(op.dense) else (op,)


def weights_only(workload: Workload) -> Workload:
    """Return the workload without the values of M that its shapes name."""
    return replace(workload, shapes=distinct((replace(shape, m=None) for shape in workload.shapes), workload.engine))
