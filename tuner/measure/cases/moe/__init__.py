"""Tuning MoE layers."""

from collections.abc import Collection

from tuning_tables import Bucket, Problem, WeightKey

from ...cold_l2 import copies_walked
from ..tuning import FamilyTuning, Steps, spaced

# Experts get unequal numbers of rows, so a layer's time has no steps in M. It is sampled on a log scale.
_EDGES: Steps = ((2, 1), *((1 << power, 1 << power - 2) for power in range(3, 15)))
_PROBES: Steps = tuple((1 << power, 1 << power - 3) for power in range(3, 15))
_FEW_TOKENS = (1, 2, 4)
"""These M are always searched, since each of the first tokens brings experts of its own."""
_LEAST_DRAWS = ((64, 8), (512, 4))
"""The fewest draws up to each M, so that no config is tuned to one. With many tokens, all draws are much alike."""
_SLOWEST_BYTES_PER_SECOND = 1e11


class MoeTuning(FamilyTuning):
    bench_ms = (1, 4, 16, 64, 256, 1024, 4096)
    reports_rivals = optional = True
    prefers_beating_rivals = True  # the best mean of two routings may lose to an engine on one of them

    def open_bucket_m(self, weight: WeightKey) -> int:
        return 8192

    def inner_edges(self, bucket: Bucket, top: Problem, l2_bytes: int) -> dict[int, bool]:
        return {m: m in _FEW_TOKENS for m in spaced(_EDGES, bucket, top.m)}

    def probes(self, bucket: Bucket, top: Problem, l2_bytes: int, rivals: Collection[str]) -> dict[int, bool]:
        return dict.fromkeys(spaced(_PROBES, bucket, top.m), False) | {bucket.m_min: True}

    def longest_round_seconds(self, problem: Problem, l2_bytes: int) -> float:
        reading = problem.traffic_bytes / _SLOWEST_BYTES_PER_SECOND
        return max(super().longest_round_seconds(problem, l2_bytes), reading) * 2 * draws_walked(problem, l2_bytes)

    def rivals_gemm(self, problem: Problem) -> None:
        return None


def draws_walked(problem: Problem, l2_bytes: int) -> int:
    """Return how many random draws of one routing a timed graph cycles through."""
    least = next((draws for bound, draws in _LEAST_DRAWS if problem.m <= bound), 2)
    return max(least, copies_walked(problem.m, problem.traffic_bytes, l2_bytes))


TUNING = MoeTuning()
