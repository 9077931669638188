"""Compiling candidates in a pool of processes, before the GPU needs them."""

import itertools
import multiprocessing
import os
import queue
import threading
from collections.abc import Hashable
from concurrent.futures import CancelledError, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from dispatch.backends import BACKEND_NAMES, Call, get_backend
from dispatch.errors import BuildError, ResourceError
from tuning_tables import Config, DeviceLimits

from .processes import follow_parent

_MAX_WORKERS = 32


class Built(NamedTuple):
    """The result of compiling one kernel."""

    fault: str | None = None
    shared_bytes: int = 0
    too_large: bool = False
    """Whether the kernel failed only by exceeding the GPU's resources, as some candidates are expected to."""


class Builder:
    """A pool of processes that fills the kernel cache. Urgent builds go before those that are only expected."""

    def __init__(self, limits: DeviceLimits) -> None:
        self._limits = limits
        self._workers = min(_MAX_WORKERS, len(os.sched_getaffinity(0)))
        self._pool: ProcessPoolExecutor | None = None
        self._queue: queue.PriorityQueue[tuple[int, int, tuple[Future[Built], Config, Call] | None]]
        self._queue = queue.PriorityQueue()
        self._order = itertools.count()
        self._futures: dict[Hashable, Future[Built]] = {}
        self._lock = threading.Lock()
        self._closed = False
        for _ in range(self._workers):
            threading.Thread(target=self._feed, daemon=True).start()

    def submit(self, config: Config, call: Call, *, urgent: bool = True) -> Future[Built]:
        """Queue a config's kernel, and return the future of its build. Configs with one binary share a future."""
        backend = get_backend(config.backend) if config.backend in BACKEND_NAMES else None
        key = backend and (config.backend, backend.build_key(config, call, self._limits))
        with self._lock:
            known = key in self._futures
            future = self._futures.setdefault(key, Future())
            if not known and (backend is None or backend.space_needs_gpu()):
                future.set_result(Built())
            elif not future.done() and (urgent or not known):
                self._queue.put((not urgent, next(self._order), (future, config, call)))
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for future in self._futures.values():
                future.cancel()
        for _ in range(self._workers):
            self._queue.put((-1, next(self._order), None))
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _feed(self) -> None:
        while job := self._queue.get()[2]:
            future, config, call = job
            with self._lock:
                if self._closed or future.running() or future.done():
                    continue
                future.set_running_or_notify_cancel()
            try:
                is_built = get_backend(config.backend).is_built(config, call, self._limits)
                future.set_result(_build(config, call, self._limits) if is_built else self._in_pool(config, call))
            except BaseException as error:
                future.set_exception(error)

    def _in_pool(self, config: Config, call: Call) -> Built:
        """Compile in a worker process. The pool starts on first use, since that takes seconds."""
        with self._lock:
            if self._closed:
                raise CancelledError
            context = multiprocessing.get_context("spawn")
            pool = self._pool = self._pool or ProcessPoolExecutor(self._workers, context, _start_worker)
        try:
            return pool.submit(_build, config, call, self._limits).result()
        except BrokenProcessPool:
            with self._lock:
                self._pool = None if self._pool is pool else self._pool
            return Built("the compiler's process died")


def _start_worker() -> None:
    follow_parent()
    os.nice(5)  # the process that feeds the GPU must never wait for a core


def _build(config: Config, call: Call, limits: DeviceLimits) -> Built:
    try:
        binary = get_backend(config.backend).build(config, call, limits)
    except BuildError as error:
        return Built(str(error), too_large=isinstance(error, ResourceError))
    return Built(shared_bytes=binary.shared_bytes if binary else 0)
