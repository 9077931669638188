"""Building kernels before they are called: many in parallel, or in the background while torch runs the calls."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

from tuning_tables import Config, DeviceLimits, GemmDispatchError, TorchConfig

from ..cuda import driver
from ..logs import warn_once
from . import Call, get_backend

_builds: dict[Hashable, Future[Any]] = {}


class Job(NamedTuple):
    """One kernel build: a config, for a call, on a GPU with these limits."""

    config: Config
    call: Call
    limits: DeviceLimits

    @property
    def key(self) -> Hashable:
        """A value that is equal for jobs that give the same binary."""
        return self.config.backend, get_backend(self.config.backend).build_key(*self)

    @property
    def is_built(self) -> bool:
        return get_backend(self.config.backend).is_built(*self)

    def build(self, gpu: int | None = None) -> None:
        """Build the kernel. With a `gpu` index, also load it there."""
        binary = get_backend(self.config.backend).build(*self)
        if binary and gpu is not None:
            for kernel in binary.kernels:
                driver.load_function(kernel.image, kernel.entry, gpu)


def distinct(jobs: Iterable[Job]) -> list[Job]:
    """Return one job for each distinct kernel to compile. Large M come first, since those kernels take longest."""
    found: dict[Hashable, Job] = {}
    for job in jobs:
        if not isinstance(job.config, TorchConfig) and not get_backend(job.config.backend).space_needs_gpu():
            found.setdefault(job.key, job)
    return sorted(found.values(), key=lambda job: -job.call.m)


def build_all(
    jobs: Sequence[Job], gpu: int | None = None, also: Sequence[Callable[[], object]] = ()
) -> tuple[str, ...]:
    """Run the jobs and the extra builds in `also` on all cores, and return the message of each failure."""

    def attempt(build: Callable[[], object]) -> str | None:
        try:
            build()
        except GemmDispatchError as error:
            warn_once(f"a kernel cannot be used, so its calls fall back: {error}")
            return str(error)
        return None

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # the compilers release the GIL
        return tuple(filter(None, pool.map(attempt, [*(partial(job.build, gpu) for job in jobs), *also])))


def pending_build(config: Config, call: Call, limits: DeviceLimits) -> Future[Any] | None:
    """Return None if a kernel is built. Otherwise start its background build, if need be, and return the future.

    A build that has failed raises its error here.
    """
    job = Job(config, call, limits)
    if job.key not in _builds:
        if job.is_built:
            return None
        _builds[job.key] = _background().submit(job.build)
    if not (build := _builds[job.key]).done():
        return build
    build.result()
    return None


@cache
def _background() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(2, "dispatch-build")
