"""The standard ranges of M, by which sweeps are laid out and misses are grouped."""

from bisect import bisect_left
from typing import NamedTuple

MAX_M = None
"""The upper bound of a bucket that is open at the top."""

STANDARD_EDGES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
DECODE_UP_TO = 256
"""GEMMs with up to this many tokens count as decode, and larger ones as prefill."""


class Bucket(NamedTuple):
    """All M from `m_min` to `m`, both included."""

    m_min: int
    m: int | None

    def holds(self, m: int) -> bool:
        return self.m_min <= m and (self.m is None or m <= self.m)

    def overlaps(self, other: "Bucket") -> bool:
        return self.holds(other.m_min) or other.holds(self.m_min)

    def __str__(self) -> str:
        return f"{self.m_min}..{'MAX_M' if self.m is None else self.m}"


STANDARD_BUCKETS = tuple(
    Bucket(below + 1, edge) for below, edge in zip((0, *STANDARD_EDGES), (*STANDARD_EDGES, MAX_M), strict=True)
)


def standard_bucket(m: int) -> Bucket:
    """Return the standard bucket that holds `m`."""
    return STANDARD_BUCKETS[bisect_left(STANDARD_EDGES, m)]
