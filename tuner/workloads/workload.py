"""What a sweep is asked to tune."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tuning_tables import Op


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
