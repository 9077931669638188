"""The sizes of the timing protocol."""

import math

L2_CLEARS = 4
"""L2 is cleared by reading this many times its size."""

_L2_WALKS = 5.2
_MAX_COPIES = 96
_MANY_COPIES_UP_TO = 1024


def copies_walked(m: int, weight_bytes: int, l2_bytes: int) -> int:
    """How many copies of the weight one graph walks."""
    return 2 if m > _MANY_COPIES_UP_TO else min(_MAX_COPIES, max(2, math.ceil(_L2_WALKS * l2_bytes / weight_bytes)))
