"""Compiling the rivals' block FP8 kernels in parallel, before the GPU needs them.

DeepGEMM compiles dozens of kernels for each weight, for seconds each, and keeps them on disk. A kernel that is not
there in time is compiled by the measuring process, which also reports any fault.
"""

import multiprocessing
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue

from dispatch.cuda.driver import Gpu
from tuning_tables import Problem, standard_bucket
from tuning_tables.rivals import FLASHINFER_UP_TO

from ..cases import tuning_of
from ..gpus import spare_bytes
from ..measurer import USUAL_RACES, RaceOptions
from ..processes import follow_parent
from .installed import installed_engines, race_only

_MOST_WORKERS, _CORES_EACH = 8, 3
_BYTES_EACH, _BYTES_FOR_RACES = 2 << 30, 12 << 30
_TILE_M = 16
"""The fewest rows in a DeepGEMM tile. DeepGEMM chooses its kernel by the number of tiles."""

_Build = Callable[[int, Problem], object]


def build_bucket(index: int, top: Problem, options: RaceOptions = USUAL_RACES) -> None:
    """Compile the rivals for `top`'s bucket. They run in a graph that is never replayed, so no race is disturbed."""
    import torch

    from ..cases.dense.tensors import blank_blocks
    from .dense import dense_rivals

    race_only(options.rivals)
    torch.cuda.set_device(index)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        for m in _sizes(top.m):
            case = blank_blocks(top._replace(m=m))
            for make in dense_rivals(case.problem).values():
                if gemm := make(case):
                    gemm(case.weights[0])


def _sizes(top: int) -> list[int]:
    """Return an M for each number of tiles in a bucket, from `top` down.

    FlashInfer's tiles for few tokens have 8 rows.
    """
    m_min = standard_bucket(top).m_min
    few = range(min(top, FLASHINFER_UP_TO), m_min - 1, -_TILE_M // 2)
    return list(dict.fromkeys([*range(top, m_min - 1, -_TILE_M), *few]))


class RivalBuilder:
    """A pool of processes that compile rivals. Each takes GPU memory, since DeepGEMM compiles only for GPU tensors."""

    def __init__(self, gpu: Gpu, build: _Build = build_bucket) -> None:
        self._gpu, self._build = gpu, build
        self._context = multiprocessing.get_context("spawn")
        self._queue: Queue[Problem] = self._context.Queue()
        self._queue.cancel_join_thread()
        self._workers: list[BaseProcess] = []
        self._expected: set[Problem] = set()
        self._lock = threading.Lock()
        self._closed = False

    def expect(self, problem: Problem) -> None:
        """Queue the rivals' kernels for a problem, and for the smaller M of its standard bucket."""
        if not problem.op.is_blockwise or not (gemm := tuning_of(problem.op).rivals_gemm(problem)):
            return
        with self._lock:
            if self._closed or gemm in self._expected:
                return
            for _ in range(0 if self._expected else _worker_count(self._gpu)):
                arguments = (self._queue, self._build, self._gpu.index)
                self._workers.append(self._context.Process(target=_work, args=arguments, daemon=True))
                self._workers[-1].start()
            self._expected.add(gemm)
            if self._workers:
                self._queue.put(gemm)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.join(10)


def _worker_count(gpu: Gpu) -> int:
    if not installed_engines() and not find_spec("deep_gemm"):
        return 0
    room = max(0, spare_bytes(gpu) - _BYTES_FOR_RACES) // _BYTES_EACH
    return min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // _CORES_EACH, room)


def _work(queue: "Queue[Problem]", build: _Build, index: int) -> None:
    follow_parent()
    os.nice(5)
    for descriptor in (1, 2):  # an engine's notices come once, from the measuring process
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    while True:
        problem = queue.get()
        with suppress(Exception):  # another project's kernel may fail in any way
            build(index, problem)
