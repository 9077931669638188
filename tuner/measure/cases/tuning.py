"""The questions that the search, the sweep and the reports ask of a family. The defaults suit one plain GEMM."""

from collections.abc import Collection, Sequence

from tuning_tables import Bucket, Problem, WeightKey
from tuning_tables.keys import dims_of, is_chained
from tuning_tables.rivals import FLASHINFER_UP_TO, engine_in

Steps = Sequence[tuple[int, int]]
"""A grid of M, as pairs of an upper bound and the spacing of the values up to it."""

TILE_EDGES: Steps = ((1, 1), (32, 8), (64, 16), (256, 32), (512, 64), (2048, 128), (8192, 256), (16384, 512))
"""Where a GEMM's time may step. It is flat between multiples of the kernel's tile."""
_PROBES: Steps = ((8, 1), (1024, 16), (2048, 32), (4096, 64), (8192, 128), (16384, 256))
_MOST_HANDICAP, _MOST_HANDICAP_US = 0.02, 5.0
_SLOWEST_FLOPS_PER_SECOND = 2e13


class FamilyTuning:
    """How one family's problems are searched and reported."""

    bench_ms: tuple[int, ...] = (1, 16, 64, 128, 256, 512, 1024, 4096)
    """The values of M that `tuner bench` times by default."""
    report_note = ""
    """A line for the report of a sweep that tuned this family."""
    reports_rivals = False
    """Whether a sweep's report gives the speed-ups over each engine's kernel, because the baseline says little."""
    optional = False
    """Whether a sweep leaves out a weight that it has no kernel or recording for, rather than failing."""
    prefers_beating_rivals = False
    """Whether a finalist that beats more rivals goes before a faster one."""

    def open_bucket_m(self, weight: WeightKey) -> int:
        """Return the M for the bucket with no upper edge. A partly filled last wave hardly matters there."""
        return 16384 if weight.n < 8192 else 8192 if weight.n <= 32768 else 4352

    def inner_edges(self, bucket: Bucket, top: Problem, l2_bytes: int) -> dict[int, bool]:
        """Return each M below `top` where another config may win, and whether to search it whatever the estimate."""
        return dict.fromkeys(spaced(TILE_EDGES, bucket, top.m), False)

    def probes(self, bucket: Bucket, top: Problem, l2_bytes: int, rivals: Collection[str]) -> dict[int, bool]:
        """Return each M where a winner is timed against its baselines, and whether to do so even with a wide lead."""
        rounded = spaced(_PROBES, bucket, top.m)  # torch often gives the M just below a round one another kernel
        required = [top.m - 1, bucket.m_min]
        if top.op.is_blockwise and "vllm" in map(engine_in, rivals):
            required += [FLASHINFER_UP_TO, FLASHINFER_UP_TO + 1]
        return dict.fromkeys({*rounded, *(m - 1 for m in rounded)}, False) | dict.fromkeys(required, True)

    def torch_handicap(self, problem: Problem, torch_us: float | None) -> float:
        """Return the factor by which torch's time is raised before it is compared with ours.

        Only engines use chained rows. There torch's FP8 call costs the host far more than our launch, so a tie is ours.
        """
        if not torch_us or not is_chained(problem.dims) or not problem.op.is_fp8:
            return 1.0
        return 1 + min(_MOST_HANDICAP, _MOST_HANDICAP_US / torch_us)

    def longest_round_seconds(self, problem: Problem, l2_bytes: int) -> float:
        """Return a generous time for one config's round of a race, from which a hang is detected."""
        return problem.flops / _SLOWEST_FLOPS_PER_SECOND

    def rivals_gemm(self, problem: Problem) -> Problem | None:
        """Return the plain GEMM that the rivals run as part of this problem, or None if they run none."""
        return dense_part(problem)


def dense_part(problem: Problem) -> Problem:
    """Return the plain GEMM of a problem's weight format and sizes."""
    grouping = dims_of(dict(problem.dims), problem.op.weight_format.dimensions)
    return Problem(problem.op.dense, problem.m, problem.n, problem.k, grouping)


def spaced(steps: Steps, bucket: Bucket, top: int) -> set[int]:
    """Return the values of a grid that lie in the bucket and below `top`."""
    bounds = zip((0, *(bound for bound, _ in steps)), steps, strict=False)
    every = (m for below, (bound, step) in bounds for m in range(below // step * step + step, bound + 1, step))
    return {m for m in every if bucket.m_min <= m < top}
