"""Comparing two contenders round by round, which cancels the drift of clocks and power."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_LEAST_NOISE = 0.002


class Paired(NamedTuple):
    """A speed-up, and its uncertainty."""

    speedup: float
    noise: float
    """About two standard errors of `speedup`, as a share of it."""


def paired(times: Sequence[float], baseline: Sequence[float]) -> Paired:
    """Return the median speed-up of `times` over `baseline`, which were measured in the same rounds."""
    logs = [math.log(theirs / ours) for ours, theirs in zip(times, baseline, strict=True)]
    middle = statistics.median(logs)
    deviation = 1.4826 * statistics.median(abs(log - middle) for log in logs)
    return Paired(math.exp(middle), max(_LEAST_NOISE, 2 * 1.2533 * deviation / math.sqrt(len(logs))))
