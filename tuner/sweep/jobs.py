"""Cutting a workload into jobs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tuning_tables import STANDARD_BUCKETS, Bucket, Op, Problem, WeightKey, standard_bucket
from tuning_tables.buckets import DECODE_UP_TO
from tuning_tables.ops import MAX_DIMENSION, rowwise_op
from tuning_tables.workload import Shape, ops_to_tune

from ..measure.cases import top_m

_BUCKET_SECONDS, _SECONDS_PER_FLOP = 0.5, 0.5e-12
"""Roughly what the shortest search of a prefill bucket takes on an H100."""


class Task(NamedTuple):
    """One standard bucket of one weight in one op."""

    weight: WeightKey
    bucket: Bucket
    wanted: tuple[int, ...] = ()
    """The most frequent values of M in this bucket that the workload or --m names. Each is measured."""

    @property
    def top(self) -> Problem:
        """The problem at which the bucket is searched."""
        return Problem.of(self.weight, top_m(self.bucket, self.weight, self.wanted))

    @property
    def is_decode(self) -> bool:
        return self.bucket.m_min <= DECODE_UP_TO

    @property
    def reserved_seconds(self) -> float:
        """The part of a budget that is kept for a prefill bucket, so that those before it leave it time."""
        return 0 if self.is_decode else _BUCKET_SECONDS + _SECONDS_PER_FLOP * self.top.flops

    @property
    def needs_plain_rows(self) -> bool:
        """Whether this task's baseline runs the rows of its plain GEMM, which a sweep must therefore tune first."""
        return len(ops_to_tune(Op(self.weight.op))) > 1


Job = tuple[Task, ...]
"""The tasks of one weight in ops that run the same kernels, decode first. Each learns from those before it.

In each phase, a gated op's tasks follow those of its plain GEMM, whose new rows are its baseline.
"""

_MOST_WANTED = 4


def plan_jobs(shapes: Iterable[Shape], ms: Sequence[int] = ()) -> list[Job]:
    """Return the jobs for these shapes, in order. A shape with no M takes `ms`, or else every standard bucket."""
    counts: dict[WeightKey, dict[Bucket, dict[int, int]]] = defaultdict(lambda: defaultdict(dict))
    for shape in shapes:
        buckets = counts[shape.weight]
        for m in [shape.m] if shape.m else ms:
            buckets[standard_bucket(m)][m] = buckets[standard_bucket(m)].get(m, 0) + shape.count
        if not shape.m and not ms:
            most = shape.m_max or MAX_DIMENSION
            buckets.update({bucket: buckets[bucket] for bucket in STANDARD_BUCKETS if bucket.m_min <= most})
    places = {shape: at for at, shape in enumerate(dict.fromkeys(weight.shape for weight in counts))}
    jobs: dict[WeightKey, list[Task]] = defaultdict(list)
    for weight, buckets in counts.items():
        kernels = weight._replace(op=rowwise_op(ops_to_tune(Op(weight.op))[0]))
        for bucket in sorted(buckets, key=lambda bucket: bucket.m_min):
            commonest = sorted(buckets[bucket], key=lambda m: (-buckets[bucket][m], -m))[:_MOST_WANTED]
            jobs[kernels].append(Task(weight, bucket, tuple(sorted(commonest))))
    ordered = sorted(jobs, key=lambda key: places[key.shape])
    return [tuple(sorted(jobs[key], key=lambda task: (not task.is_decode, task.needs_plain_rows))) for key in ordered]
