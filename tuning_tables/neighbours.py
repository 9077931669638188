"""Whether measured rows of similar weights show that an untuned kernel of ours will beat an engine's."""

import math

from .buckets import standard_bucket
from .configs import Sm90Config
from .keys import WeightKey
from .lookup import Decision, Index
from .ops import Op
from .rivals import rival_us

GUESSED_UP_TO = 256
"""Engines run these M in graphs of a few sizes, so the kernels can be built at the start. Above, margins are thin."""
GUESSED_MS = (8, *range(16, GUESSED_UP_TO + 1, 16))
"""A guess is made for the first of these that holds M."""
SAFE_SPEEDUP = 1.10

_GUESSED_OPS = (Op.FP8_ROW_FAST, Op.FP8_TENSOR_FAST)
"""For the others the engines call cuBLASLt or DeepGEMM, whose speed on one shape says too little of the next."""
_NEIGHBOURS = 3
_FEWEST_NEIGHBOURS = 2
_FURTHEST = 1.0
"""In doublings of N, and of K."""


def guess_is_safe(index: Index, weight: WeightKey, m: int, engine: str) -> bool:
    """If the nearest weights all beat the engine by a wide margin with our own kernel, throughout M's bucket.

    Only races against the engine itself, on this very device, count.
    """
    if m > GUESSED_UP_TO or weight.op not in _GUESSED_OPS:
        return False

    def distances(other: WeightKey) -> tuple[float, float]:
        return abs(math.log2(other.n / weight.n)), abs(math.log2(other.k / weight.k))

    def wins_clearly(decision: Decision) -> bool:
        if not (row := decision.row) or decision.matches[0].entry.table.device != index.device:
            return False
        return isinstance(row.config, Sm90Config) and (rival_us(row, engine) or 0) >= SAFE_SPEEDUP * (row.time_us or 1)

    near = [other for other in index.weights_like(weight) if max(distances(other)) <= _FURTHEST]
    near.sort(key=lambda other: (math.hypot(*distances(other)), other))
    raced = (index.across(other, standard_bucket(m)) for other in near)
    evidence = [each for each in raced if all(decision.hit or decision.lost for decision in each)][:_NEIGHBOURS]
    return len(evidence) >= _FEWEST_NEIGHBOURS and all(wins_clearly(each) for bucket in evidence for each in bucket)


def guessed_m(m: int) -> int:
    return next(each for each in GUESSED_MS if each >= m)
