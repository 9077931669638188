"""Compiling the rivals' block FP8 kernels in parallel, ahead of the GPU.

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

from dispatch.cuda.driver import Card
from tuning_tables import Op, Problem, standard_bucket
from tuning_tables.rivals import FLASHINFER_UP_TO

from .cards import spare_bytes
from .engines import installed_engines
from .processes import follow_parent

_MOST_WORKERS, _CORES_EACH = 8, 3
_BYTES_EACH, _BYTES_FOR_RACES = 2 << 30, 12 << 30
_TILE_M = 16
"""DeepGEMM chooses by the number of tiles, and none has fewer rows."""

_Build = Callable[[int, Problem], object]


def build_bucket(index: int, top: Problem) -> None:
    """The calls are captured in a graph that is never replayed, so nothing runs on the GPU beside a race."""
    import torch

    from .operands import blank_blocks
    from .rivals import matrix_rivals

    torch.cuda.set_device(index)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        for m in _sizes(top.m):
            case = blank_blocks(top._replace(m=m))
            for make in matrix_rivals(case.problem).values():
                if product := make(case):
                    product(case.weights[0])


def _sizes(top: int) -> list[int]:
    """An M for each number of tiles in a bucket, from `top` down. FlashInfer's tiles for few tokens have 8 rows."""
    m_min = standard_bucket(top).m_min
    few = range(min(top, FLASHINFER_UP_TO), m_min - 1, -_TILE_M // 2)
    return list(dict.fromkeys([*range(top, m_min - 1, -_TILE_M), *few]))


class RivalBuilder:
    """DeepGEMM compiles only for tensors on a GPU, so each process takes some of the GPU's memory."""

    def __init__(self, card: Card, build: _Build = build_bucket) -> None:
        self._card, self._build = card, build
        self._context = multiprocessing.get_context("spawn")
        self._queue: Queue[Problem] = self._context.Queue()
        self._queue.cancel_join_thread()
        self._workers: list[BaseProcess] = []
        self._expected: set[Problem] = set()
        self._lock = threading.Lock()
        self._closed = False

    def expect(self, problem: Problem) -> None:
        """The M below it in its standard bucket will be raced too."""
        if not problem.op.is_blockwise or problem.op.has_experts:
            return
        product = Problem(Op.FP8_BLOCK, problem.m, problem.n, problem.k)
        with self._lock:
            if self._closed or product in self._expected:
                return
            for _ in range(0 if self._expected else _worker_count(self._card)):
                arguments = (self._queue, self._build, self._card.index)
                self._workers.append(self._context.Process(target=_work, args=arguments, daemon=True))
                self._workers[-1].start()
            self._expected.add(product)
            if self._workers:
                self._queue.put(product)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.join(10)


def _worker_count(card: Card) -> int:
    if not installed_engines() and not find_spec("deep_gemm"):
        return 0
    room = max(0, spare_bytes(card) - _BYTES_FOR_RACES) // _BYTES_EACH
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
