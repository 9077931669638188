"""Guarded guesses: whether the rows of similar weights show that an untuned kernel of ours will beat an engine's."""

import math

from .buckets import standard_bucket
from .configs import Sm90Config
from .decision import Decision
from .keys import WeightKey
from .lookup import Index
from .ops import Op
from .rivals import rival_us

GUESSED_UP_TO = 256
"""The largest M for a guess. Engines run these M in a few graph sizes, and above it our margins are thin."""
GUESSED_MS = (8, *range(16, GUESSED_UP_TO + 1, 16))
"""The values of M that guesses are made for. A call uses the first that is at least its own M."""
SAFE_SPEEDUP = 1.10

_GUESSED_OPS = (Op.FP8_ROW_FAST, Op.FP8_TENSOR_FAST)
"""The ops that may be guessed. For others engines call cuBLASLt or DeepGEMM, whose speed varies too much by shape."""
_NEIGHBOURS = 3
_FEWEST_NEIGHBOURS = 2
_FURTHEST = 1.0
"""How far a neighbouring weight may be, in doublings of N and of K."""


def guess_is_safe(index: Index, weight: WeightKey, m: int, engine: str) -> bool:
    """Return whether our kernel beat the engine by a wide margin on all the nearest weights, throughout M's bucket.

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
    """Return the M whose guessed config a call of `m` tokens runs."""
    return next(each for each in GUESSED_MS if each >= m)
