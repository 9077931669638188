"""The values of M in a bucket at which a config is searched for, and those at which the winner is only timed."""

from bisect import bisect_right
from collections.abc import Collection, Sequence

from tuning_tables import Bucket, Op, Problem, WeightKey

_Steps = Sequence[tuple[int, int]]
"""Up to each M, the spacing of the values."""

_EDGES: _Steps = ((1, 1), (32, 8), (64, 16), (256, 32), (512, 64), (2048, 128), (8192, 256), (16384, 512))
"""A kernel's time is flat between multiples of its tile."""
_PROBES: _Steps = ((8, 1), (1024, 16), (2048, 32), (4096, 64), (8192, 128), (16384, 256))

# Experts get unequal numbers of rows, so a layer's time has no steps in M. It is sampled on a log scale.
_EXPERT_EDGES: _Steps = ((2, 1), *((1 << power, 1 << power - 2) for power in range(3, 15)))
_EXPERT_PROBES: _Steps = tuple((1 << power, 1 << power - 3) for power in range(3, 15))
_EXPERT_TOP = 8192
_FEW_TOKENS = (1, 2, 4)


def top_m(bucket: Bucket, weight: WeightKey, wanted: Collection[int] = ()) -> int:
    """Where a bucket is tuned. For the open one, an M so large that a partly filled last wave hardly matters."""
    usual = 16384 if weight.n < 8192 else 8192 if weight.n <= 32768 else 4352
    return bucket.m or max([_EXPERT_TOP if Op(weight.op).has_experts else usual, bucket.m_min, *wanted])


def inner_edges(bucket: Bucket, top: Problem) -> dict[int, bool]:
    """Where another config may take over, and whether each is searched whatever the estimate says."""
    if top.op.has_experts:  # each of the first tokens brings experts of its own
        return {m: m in _FEW_TOKENS for m in _spaced(_EXPERT_EDGES, bucket, top.m)}
    return dict.fromkeys(_spaced(_EDGES, bucket, top.m), False)


def probes(bucket: Bucket, top: Problem) -> dict[int, bool]:
    """Where a row races its rivals, and whether it does so even with a wide lead."""
    if top.op.has_experts:
        return dict.fromkeys(_spaced(_EXPERT_PROBES, bucket, top.m), False) | {bucket.m_min: True}
    rounded = _spaced(_PROBES, bucket, top.m)  # torch often gives the M just below a round one another kernel
    return dict.fromkeys({*rounded, *(m - 1 for m in rounded)}, False) | {top.m - 1: True, bucket.m_min: True}


def around_knees(bucket: Bucket, top: Problem, l2_bytes: int) -> dict[int, bool]:
    """For a LoRA GEMM, an M on each side of where its working set, and then its output, may outgrow L2.

    Each is searched and raced whatever the estimate says, and becomes an edge only if the times there call for one.
    """
    if not top.op.is_lora:
        return {}
    every, edges = range(1, top.m + 1), sorted(_spaced(_EDGES, Bucket(1, None), top.m + 1))
    knees = (bisect_right(every, l2_bytes, key=lambda m: top._replace(m=m).traffic_bytes), l2_bytes // (2 * top.n))
    places = (bisect_right(edges, knee) for knee in knees if 0 < knee < top.m)
    return {m: True for at in places for m in edges[at - 1 : at + 1] if bucket.m_min <= m < top.m}


def _spaced(steps: _Steps, bucket: Bucket, top: int) -> set[int]:
    """The multiples of each step up to its bound, that lie in the bucket below `top`."""
    bounds = zip((0, *(bound for bound, _ in steps)), steps, strict=False)
    every = (m for below, (bound, step) in bounds for m in range(below // step * step + step, bound + 1, step))
    return {m for m in every if bucket.m_min <= m < top}
