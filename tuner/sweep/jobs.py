"""Cutting a workload into jobs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tuning_tables import STANDARD_BUCKETS, Bucket, Op, Problem, standard_bucket

from ..search.bucket import top_m
from ..workloads import Shape


class Task(NamedTuple):
    """One standard bucket of one weight in one op."""

    op: Op
    n: int
    k: int
    bucket: Bucket
    wanted: tuple[int, ...] = ()
    """The commonest of the values of M in it that were asked for by name."""

    @property
    def top(self) -> Problem:
        return Problem(self.op, top_m(self.bucket, self.n, self.wanted), self.n, self.k)


Job = tuple[Task, ...]
"""The tasks of one weight in ops that run the same kernels, so that each learns from those before it."""

_MOST_WANTED = 4


def plan_jobs(shapes: Iterable[Shape], ms: Sequence[int] = ()) -> list[Job]:
    """In the order of the shapes. `ms` stand in for shapes that name no M; without any, those get every bucket."""
    counts: dict[tuple[Op, int, int], dict[Bucket, dict[int, int]]] = defaultdict(lambda: defaultdict(dict))
    for shape in shapes:
        buckets = counts[shape.op, shape.n, shape.k]
        for m in [shape.m] if shape.m else ms:
            buckets[standard_bucket(m)][m] = buckets[standard_bucket(m)].get(m, 0) + shape.count
        if not shape.m and not ms:
            buckets.update({bucket: buckets[bucket] for bucket in STANDARD_BUCKETS})
    places = {weight: at for at, weight in enumerate(dict.fromkeys(key[1:] for key in counts))}
    jobs: dict[tuple[int, object], list[Task]] = defaultdict(list)
    for (op, n, k), buckets in counts.items():
        family = op.replace("tensor", "row")
        for bucket in sorted(buckets, key=lambda bucket: bucket.m_min):
            commonest = sorted(buckets[bucket], key=lambda m: (-buckets[bucket][m], -m))[:_MOST_WANTED]
            jobs[places[n, k], family].append(Task(op, n, k, bucket, tuple(sorted(commonest))))
    return [tuple(jobs[key]) for key in sorted(jobs, key=lambda key: key[0])]
