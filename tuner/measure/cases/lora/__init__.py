"""Tuning GEMMs with LoRA adapters."""

from bisect import bisect_right
from collections.abc import Collection

from tuning_tables import Bucket, Problem

from ..tuning import TILE_EDGES, FamilyTuning, spaced


class LoraTuning(FamilyTuning):
    reports_rivals = True

    def inner_edges(self, bucket: Bucket, top: Problem, l2_bytes: int) -> dict[int, bool]:
        return super().inner_edges(bucket, top, l2_bytes) | around_knees(bucket, top, l2_bytes)

    def probes(self, bucket: Bucket, top: Problem, l2_bytes: int, rivals: Collection[str]) -> dict[int, bool]:
        return super().probes(bucket, top, l2_bytes, rivals) | around_knees(bucket, top, l2_bytes)


def around_knees(bucket: Bucket, top: Problem, l2_bytes: int) -> dict[int, bool]:
    """Return an M on each side of where the working set, and then the output alone, outgrows L2.

    Each is searched and raced whatever the estimate says, and becomes an edge only if the times there call for one.
    """
    every, edges = range(1, top.m + 1), sorted(spaced(TILE_EDGES, Bucket(1, None), top.m + 1))
    knees = (bisect_right(every, l2_bytes, key=lambda m: top._replace(m=m).traffic_bytes), l2_bytes // (2 * top.n))
    places = (bisect_right(edges, knee) for knee in knees if 0 < knee < top.m)
    return {m: True for at in places for m in edges[at - 1 : at + 1] if bucket.m_min <= m < top.m}


TUNING = LoraTuning()
