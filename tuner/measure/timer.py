"""The timing protocol. docs/tuning.md gives the reason for each step."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch

from dispatch.cuda import driver

from .cases.base import Gemm
from .cold_l2 import L2_CLEARS

_PROBE_KERNELS = 32
_CLOCK_TOLERANCE = 1.04
_LONGEST_WAIT_SECONDS = 0.3
_SLICE_PROBE_PARTS, _SLICE_PROBE_KERNELS = 20, 128
"""Together these take several ms, which is longer than the time slice that the GPU gives to one process."""
_PREEMPTED = 1.5


class GraphTimer:
    """A timer of CUDA graphs on one GPU. It makes that GPU current, with a stream of its own for capture."""

    device = "cuda"

    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)
        torch.cuda.set_stream(torch.cuda.Stream())
        self.l2_bytes = driver.gpu(index).limits.l2_bytes
        self._spacer = torch.zeros(4096, device="cuda")
        self._other = torch.randn(L2_CLEARS * self.l2_bytes // 4, device="cuda")
        self._pool = torch.cuda.graph_pool_handle()
        self._events: list[torch.cuda.Event] = []
        self._empty: dict[int, tuple[torch.cuda.CUDAGraph, float]] = {}
        self._random = random.Random(0)
        self._spacers_us(_PROBE_KERNELS)  # at the idle GPU's clock. Its graph also keeps the shared pool alive

    @property
    def stream(self) -> int:
        return int(torch.cuda.current_stream().cuda_stream)

    def capture(
        self, gemm: Gemm, steps: Sequence[object], before: Callable[[], object] | None = None
    ) -> torch.cuda.CUDAGraph:
        """Return a graph that runs the GEMM on each step, after a small spacer kernel as in a model.

        `before` replaces the spacer. `race` still subtracts only the spacer's time.
        """
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool)
        try:
            for step in steps:
                before() if before else self._spacer.add_(1)
                gemm(step)
        finally:
            graph.capture_end()
        return graph

    def race(self, graphs: Sequence[torch.cuda.CUDAGraph], copies: int, rounds: int) -> list[list[float]]:
        """Return, for each graph of `copies` GEMMs, the µs of one GEMM in each round."""
        spacers = self._spacers_us(copies)
        return [[max(0.01, (each - spacers) / copies) for each in times] for times in self._replay(graphs, rounds)]

    def wait_for_clock(self) -> None:
        """Wait until the SM clock recovers, about a tenth of a second after GEMMs that reach the power limit.

        The driver's reading of the clock lags, so the time of some small kernels is used instead.
        """
        graph, usual_us = self._empty[_PROBE_KERNELS]
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while min(self._replay([graph], 3)[0]) > _CLOCK_TOLERANCE * usual_us and time.monotonic() < deadline:
            time.sleep(0.01)

    def is_shared(self) -> bool:
        """Return whether another process is running kernels on the GPU just now.

        The GPU then runs each process in turn, so one of the probe's equal parts takes much longer than the others.
        """
        graph, marks = self._slice_probe
        graph.replay()
        torch.cuda.current_stream().synchronize()
        times = [start.elapsed_time(end) for start, end in pairwise(marks)]
        return bool(max(times) > _PREEMPTED * statistics.median(times))

    @cached_property
    def _slice_probe(self) -> tuple[torch.cuda.CUDAGraph, list[torch.cuda.Event]]:
        """A graph of equal parts, and the events between them. They are in the graph, so the CPU cannot delay them."""
        marks = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(_SLICE_PROBE_PARTS + 1)]

        def part(mark: Any) -> None:
            for _ in range(_SLICE_PROBE_KERNELS):
                self._spacer.add_(1)
            mark.record()

        graph = self.capture(part, marks)
        graph.replay()  # which uploads it
        return graph, marks

    def _spacers_us(self, copies: int) -> float:
        """Return the time of a graph of just `copies` spacer kernels."""
        if copies not in self._empty:
            if self._empty:
                self.wait_for_clock()
            self._spacer.add_(1)
            graph = self.capture(lambda _: None, [self._spacer] * copies)
            self._empty[copies] = graph, statistics.median(self._replay([graph], 31)[0])
        return self._empty[copies][1]

    def _replay(self, graphs: Sequence[torch.cuda.CUDAGraph], rounds: int) -> list[list[float]]:
        """Return each graph's µs in each round.

        Replays are queued with no pause, shuffled in each round, and start from a cleared L2. One untimed replay
        uploads each graph first.
        """
        order = [at for _ in range(rounds) for at in self._random.sample(range(len(graphs)), len(graphs))]
        self._events += [torch.cuda.Event(enable_timing=True) for _ in range(2 * len(order) - len(self._events))]
        marks = list(zip(order, self._events[::2], self._events[1::2], strict=False))
        stream = torch.cuda.current_stream()
        for graph in graphs:
            graph.replay()
        for at, start, end in marks:
            self._other.sum()
            start.record(stream)
            graphs[at].replay()
            end.record(stream)
        stream.synchronize()
        times: list[list[float]] = [[] for _ in graphs]
        for at, start, end in marks:
            times[at].append(1e3 * start.elapsed_time(end))
        return times
