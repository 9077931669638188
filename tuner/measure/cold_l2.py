"""The sizes of the timing protocol."""

import math

from tuning_tables import Problem

L2_CLEARS = 4
"""L2 is cleared by reading this many times its size."""

_L2_WALKS = 5.2
_MAX_COPIES = 96
_MANY_COPIES_UP_TO = 1024
_LEAST_DRAWS = ((64, 8), (512, 4))
"""Up to each M, so that no config is tuned to one draw. Many tokens spread much alike in every draw."""


def copies_walked(m: int, weight_bytes: int, l2_bytes: int) -> int:
    """How many copies of the weight one graph walks."""
    return 2 if m > _MANY_COPIES_UP_TO else min(_MAX_COPIES, max(2, math.ceil(_L2_WALKS * l2_bytes / weight_bytes)))


def draws_walked(problem: Problem, l2_bytes: int) -> int:
    """How many draws of one routing a graph of an expert GEMM walks."""
    least = next((draws for bound, draws in _LEAST_DRAWS if problem.m <= bound), 2)
    return max(least, copies_walked(problem.m, problem.traffic_bytes, l2_bytes))


def layers_walked(problem: Problem, l2_bytes: int) -> int:
    """How many copies of the layer those draws take turns on."""
    layer_bytes = problem.routing.experts * problem.op.weight_bytes(problem.expert_elements)
    return min(_MAX_COPIES, math.ceil(_L2_WALKS * l2_bytes / layer_bytes))
