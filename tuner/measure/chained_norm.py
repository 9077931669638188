"""The kernel that precedes each timed GEMM of a chained row: our residual add and RMSNorm, as in an engine."""

from collections.abc import Callable
from functools import partial

import torch

from dispatch.backends.quantization import UNQUANTIZED
from dispatch.ops.elementwise import StepOperands, elementwise
from tuning_tables.buckets import DECODE_UP_TO

_WIDTH = 4096


def norm_before(m: int, device: str) -> Callable[[], object]:
    """Return a function that runs the norm, warmed up for graph capture.

    Its rows stop at decode's largest M, since more would only add noise to the GEMM's time.
    """
    x = torch.ones(min(m, DECODE_UP_TO), _WIDTH, dtype=torch.bfloat16, device=device)
    norm = partial(elementwise, StepOperands(x, residual=x, weight=x[0].clone()), UNQUANTIZED, epsilon=1e-6)
    norm()
    return norm
