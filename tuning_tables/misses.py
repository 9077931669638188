"""Counts of calls that no row covered, as the miss file, the server and the tuner exchange them."""

from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from .buckets import Bucket, standard_bucket
from .configs.base import Flag
from .devices import KNOWN_PEAKS, device_slug
from .ops import TUNABLE_OPS, Op, Problem
from .rows import Dimension, Text

MAX_COUNT = 2**62


class Miss(BaseModel):
    """The missed calls of one weight in one standard bucket of M. Fields from a later release are ignored."""

    model_config = ConfigDict(frozen=True)

    device: Text
    op: Text
    """An op's name, or for a call that has none, its dtype."""
    m: Dimension
    """The largest M that was seen."""
    n: Dimension
    k: Dimension
    count: Annotated[int, Field(strict=True, ge=1, le=MAX_COUNT)] = 1
    reason: Text = ""
    curable: Flag = True
    """False where no row could help, as with a layout or a dtype. These are never swept."""
    captured: Flag = False
    """Met during CUDA graph capture, so that one count stands for any number of replays."""
    batch_invariant: Flag = False

    @field_validator("device")
    @classmethod
    def _as_slug(cls, name: str) -> str:
        return device_slug(name)

    @property
    def bucket(self) -> Bucket:
        return standard_bucket(self.m)

    @property
    def key(self) -> tuple[object, ...]:
        """Misses with one key are added up."""
        return (
            self.device,
            self.op,
            self.n,
            self.k,
            self.bucket.m_min,
            self.curable,
            self.captured,
            self.batch_invariant,
        )

    @property
    def tunable(self) -> bool:
        return self.curable and self.op in TUNABLE_OPS

    @property
    def cost_us(self) -> float:
        """The GPU time that these calls take at the roofline: what misses are ranked by."""
        problem = Problem(Op(self.op) if self.op in TUNABLE_OPS else Op.BF16, self.m, self.n, self.k)
        return self.count * KNOWN_PEAKS.get(self.device, KNOWN_PEAKS["h100-sxm"]).floor_us(problem)

    @property
    def cure(self) -> str | None:
        """The command that tunes it, if one can."""
        if not self.tunable:
            return None
        flag = " --batch-invariant" * self.batch_invariant
        return f"tuner sweep --weight {self.n}x{self.k} --op {self.op} --m {self.m}{flag}"

    def plus(self, other: Self) -> Self:
        return other.model_copy(update={"m": max(self.m, other.m), "count": min(self.count + other.count, MAX_COUNT)})

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def ranked(misses: Iterable[Miss]) -> list[Miss]:
    """The misses added up by key, costliest first."""
    totals: dict[tuple[object, ...], Miss] = {}
    for miss in misses:
        key = miss.key
        totals[key] = totals[key].plus(miss) if key in totals else miss
    return sorted(totals.values(), key=lambda miss: -miss.cost_us)
