"""What a sweep is asked to tune."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tuning_tables import Op


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Workload:
    name: str
    """The table that its sweeps merge into by default."""
    shapes: tuple[Shape, ...]
    skipped: Mapping[str, int] = field(default_factory=dict)
    """How many entries cannot be tuned, by cause."""
