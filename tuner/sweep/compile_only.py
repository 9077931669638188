"""`tuner sweep --compile-only`: building a sweep's candidates for a GPU that need not be present."""

from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from contextlib import closing
from typing import Any

from dispatch.backends import Call, get_backend
from tuning_tables import DeviceLimits

from ..measure.builder import Builder
from ..search.scope import Scope
from .jobs import Job


def compile_candidates(
    jobs: Sequence[Job], scope: Scope, limits: DeviceLimits, each: int, progress: Callable[[int, int], object]
) -> dict[str, Any]:
    """Compile the `each` best candidates of every problem, and return a report. A shared kernel counts once."""
    problems = [task.top for job in jobs for task in job]
    with closing(Builder(limits)) as builder:
        futures = {
            builder.submit(candidate.config, Call.contiguous(problem))
            for problem in problems
            for backend in map(get_backend, scope.of_weight(problem.weight).backends)
            if not backend.space_needs_gpu()
            for candidate in backend.space(problem, limits)[:each]
        }
        builds = []
        for future in as_completed(futures):
            builds.append(future.result())
            progress(len(builds), len(futures))
    faults = sorted(build.fault for build in builds if build.fault)
    return {
        "problems": len(problems),
        "compiled": len(builds) - len(faults),
        "rejected": len(faults),
        "max_shared_bytes": max((build.shared_bytes for build in builds), default=0),
        "shared_bytes_limit": limits.shared_bytes,
        "rejections": faults,
        "faults": sorted({build.fault for build in builds if build.fault and not build.too_large}),
    }
