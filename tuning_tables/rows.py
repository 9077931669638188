"""Rows: one config for one range of M of one weight, and where it came from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from .buckets import Bucket
from .configs import Config
from .keys import FALLBACK, WILDCARD, Dims, WeightKey
from .ops import MAX_DIMENSION, Op, Problem

MIN_TIME_US, MAX_TIME_US = 1e-6, 1e12

Text = Annotated[str, StringConstraints(strict=True, max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$")]
Dimension = Annotated[int, Field(strict=True, ge=1, le=MAX_DIMENSION)]
Micros = Annotated[float, Field(strict=True, ge=MIN_TIME_US, le=MAX_TIME_US)]


def _check_date(text: str) -> str:
    datetime.fromisoformat(text)
    return text


class OriginKind(StrEnum):
    MEASURED = "measured"
    REPLAYED = "replayed"
    IMPORTED = "imported"


class Origin(BaseModel):
    """Where a row came from."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: OriginKind = OriginKind.IMPORTED
    m: Dimension | None = None
    """The M at which the row's times were measured."""
    card: Text | None = None
    """The GPU's name, as the driver gives it."""
    versions: Annotated[dict[Text, Text], Field(max_length=32)] = {}
    """The versions of the driver, the libraries and the kernel, by name."""
    date: Annotated[Text, AfterValidator(_check_date)] | None = None
    """When it was measured, in ISO 8601. A date with no zone is in UTC."""
    source: Text | None = None
    """Whom to credit for an imported row."""
    rivals_us: Annotated[dict[Text, Micros], Field(max_length=32)] = {}
    """The times of other libraries' kernels in the same race, by name."""

    @property
    def timestamp(self) -> float:
        """Seconds since 1970, or 0 for a row with no date."""
        if self.date is None:
            return 0.0
        moment = datetime.fromisoformat(self.date)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()

    def changes(self, versions: Mapping[str, str]) -> tuple[str, ...]:
        """Describe how `versions` differ from those that the row was tuned under. Any difference makes it stale."""
        return tuple(
            f"{name} {then} is now {versions[name]}"
            for name, then in self.versions.items()
            if versions.get(name, then) != then
        )


@dataclass(frozen=True, slots=True)
class Row:
    """One config for the calls of one weight with M from `m_min` to `m`, with the times of its race."""

    op: Op
    m_min: int
    m: int | None
    n: int
    k: int
    config: Config
    time_us: float | None = None
    baseline_us: float | None = None
    origin: Origin = field(default_factory=Origin)
    batch_invariant: bool = False
    dims: Dims = ()

    @classmethod
    def of(cls, key: WeightKey, bucket: Bucket, config: Config, **measurement: Any) -> Self:
        """Return a row for a key and a range. `measurement` is any of `time_us`, `baseline_us` and `origin`."""
        fields: dict[str, Any] = {**key._asdict(), "op": Op(key.op), **bucket._asdict(), **measurement}
        return cls(config=config, **fields)

    @property
    def key(self) -> WeightKey:
        return WeightKey(self.op, self.n, self.k, self.batch_invariant, self.dims)

    @property
    def is_fallback(self) -> bool:
        return FALLBACK in self.dims

    @property
    def weight(self) -> WeightKey:
        """The key of the calls that the row serves. It differs from `key` only for a fallback row."""
        return self.key.with_dim("fallback", None) if self.is_fallback else self.key

    @property
    def problem(self) -> Problem:
        """The problem that the row was measured on, or else the smallest that it serves."""
        return Problem.of(self.weight, self.origin.m or self.m_min)

    @property
    def bucket(self) -> Bucket:
        return Bucket(self.m_min, self.m)

    @property
    def is_wildcard(self) -> bool:
        return self.n == WILDCARD

    @property
    def speedup(self) -> float | None:
        """The baseline's time over the row's, where both were measured."""
        return self.baseline_us / self.time_us if self.time_us and self.baseline_us else None

    def with_bucket(self, bucket: Bucket) -> Self:
        return replace(self, m_min=bucket.m_min, m=bucket.m)

    def is_like(self, other: "Row | None") -> bool:
        """Return whether another row has this one's config and measurement, whatever its key and range."""
        return other is not None and (
            (self.time_us, self.baseline_us, self.config, self.origin)
            == (other.time_us, other.baseline_us, other.config, other.origin)
        )

    def to_json(self) -> dict[str, Any]:
        """Return the row's stored form."""
        return {
            "op": self.op.value,
            "m_min": self.m_min,
            "m": self.m,
            "n": self.n,
            "k": self.k,
            **dict(self.dims),
            **({"batch_invariant": True} if self.batch_invariant else {}),
            "config": self.config.to_json(),
            "time_us": self.time_us,
            "baseline_us": self.baseline_us,
            "origin": {"kind": self.origin.kind.value} | self.origin.model_dump(mode="json", exclude_defaults=True),
        }

    def __str__(self) -> str:
        return f"{self.op} M={self.bucket} {self.key.sizes_text}"


@dataclass(frozen=True, slots=True)
class ForeignRow:
    """A row from a later release. It is kept on rewrite and never dispatched."""

    stored: Mapping[str, Any]
    unknown: str
    """What this release does not know, such as "backend 'sm100'"."""
    key: WeightKey | None = None
    """The row's key. It is None if the row has unknown fields, since those may be part of its key."""

    @property
    def bucket(self) -> Bucket:
        return Bucket(self.stored.get("m_min", 1), self.stored["m"])

    @property
    def identity(self) -> str:
        """The row without its config and measurement, as text. A new row with the same identity replaces it."""
        outcome = ("config", "time_us", "baseline_us", "origin")
        return json.dumps({name: self.stored[name] for name in self.stored if name not in outcome}, sort_keys=True)

    def with_bucket(self, bucket: Bucket) -> Self:
        return replace(self, stored={**self.stored, "m_min": bucket.m_min, "m": bucket.m})

    def to_json(self) -> dict[str, Any]:
        return dict(self.stored)
