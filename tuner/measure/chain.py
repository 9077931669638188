"""What runs before each product of a chained row while it is timed: our add and norm, as in an engine."""

from collections.abc import Callable

import torch

from dispatch.backends.quantizing import UNQUANTIZED
from dispatch.ops.tokenwise import tokenwise
from tuning_tables.buckets import DECODE_UP_TO

_WIDTH = 4096


def norm_before(m: int, device: str) -> Callable[[], object]:
    """It has run once, and so is ready for capture. More rows than decode has would only blur the product's time."""
    x = torch.ones(min(m, DECODE_UP_TO), _WIDTH, dtype=torch.bfloat16, device=device)
    weight = x[0].clone()

    def norm() -> object:
        return tokenwise(x, UNQUANTIZED, weight=weight, epsilon=1e-6, residual=x, releases_early=True)

    norm()
    return norm
