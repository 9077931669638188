"""What a sweep is asked to tune."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tuning_tables import InputError, Op
from tuning_tables.ops import MX_BLOCK


@dataclass(frozen=True, slots=True)
class Shape:
    """One weight in one op."""

    op: Op
    n: int
    k: int
    m: int | None = None
    """None stands for every M."""
    count: int = 1
    """How often it occurs: calls in a log, or layers in a model."""
    label: str = ""
    """Such as "qkv" or "down"."""

    def to_json(self) -> dict[str, Any]:
        return {
            "op": self.op.value,
            "n": self.n,
            "k": self.k,
            **({} if self.m is None else {"m": self.m}),
            "count": self.count,
            **({"label": self.label} if self.label else {}),
        }


@dataclass(frozen=True)
class Workload:
    name: str
    """The table that its sweeps merge into by default."""
    shapes: tuple[Shape, ...]
    skipped: Mapping[str, int] = field(default_factory=dict)
    """How many entries cannot be tuned, by cause."""
    notes: tuple[str, ...] = ()
    """What the user should know of it, such as a guess."""


def distinct(shapes: Iterable[Shape]) -> tuple[Shape, ...]:
    """Each (op, N, K, M) once, in order of first sight, with counts added and labels joined."""
    found: dict[tuple[object, ...], Shape] = {}
    for shape in shapes:
        key = (shape.op, shape.n, shape.k, shape.m)
        if earlier := found.get(key):
            label = ", ".join(filter(None, dict.fromkeys((*earlier.label.split(", "), shape.label))))
            shape = replace(earlier, count=earlier.count + shape.count, label=label)
        found[key] = shape
    return tuple(found.values())


def tunable(workload: Workload) -> Workload:
    """Without the shapes that neither torch nor a kernel of ours can run."""
    skipped, shapes = Counter(workload.skipped), []
    for shape in workload.shapes:
        if shape.op.is_mx and shape.k % MX_BLOCK:
            skipped[f"MX needs K to be a multiple of {MX_BLOCK}"] += shape.count
        elif shape.op.is_fp8 and (shape.n % 16 or shape.k % 16):
            skipped["FP8 needs N and K to be multiples of 16"] += shape.count
        else:
            shapes.append(shape)
    if not shapes:
        causes = "; ".join(f"{count}: {cause}" for cause, count in skipped.most_common(5))
        raise InputError(f"nothing in this workload can be tuned ({causes})")
    return replace(workload, shapes=tuple(shapes), skipped=skipped)


def weights_only(workload: Workload) -> Workload:
    """Its weights, without the values of M that it names."""
    weights = distinct(replace(shape, m=None) for shape in workload.shapes)
    return replace(workload, shapes=weights)
