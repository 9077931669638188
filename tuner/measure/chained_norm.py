"""The kernel that precedes each timed GEMM of a chained row: our residual add and RMSNorm, as in an engine."""

from collections.abc import Callable

import torch

from dispatch.backends.quantization import UNQUANTIZED
from dispatch.ops.elementwise import elementwise
from tuning_tables.buckets import DECODE_UP_TO

_WIDTH = 4096


def norm_before(m: int, device: str) -> Callable[[], object]:
    """Return a function that runs the norm, warmed up for graph capture.

    Its rows stop at decode's largest M, since more would only add noise to the GEMM's time.
    """
    x = torch.ones(min(m, DECODE_UP_TO), _WIDTH, dtype=torch.bfloat16, device=device)
    weight = x[0].clone()

    def norm() -> object:
        return elementwise(x, UNQUANTIZED, weight=weight, epsilon=1e-6, residual=x, releases_early=True)

    norm()
    return norm
