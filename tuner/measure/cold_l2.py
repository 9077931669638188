"""How much memory a timed graph must read so that its weights come from HBM, as they do in a model."""

import math

L2_CLEARS = 4
"""L2 is cleared by reading this many times its size."""

_L2_WALKS = 5.2
_MAX_COPIES = 96
_MANY_COPIES_UP_TO = 1024


def copies_to_evict(size_bytes: int, l2_bytes: int) -> int:
    """Return how many copies of a tensor must be read in turn for each to have left L2 before its next use."""
    return min(_MAX_COPIES, math.ceil(_L2_WALKS * l2_bytes / size_bytes))


def copies_walked(m: int, weight_bytes: int, l2_bytes: int) -> int:
    """Return how many copies of the weight one timed graph cycles through."""
    return 2 if m > _MANY_COPIES_UP_TO else max(2, copies_to_evict(weight_bytes, l2_bytes))
