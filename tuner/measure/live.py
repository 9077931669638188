"""Measuring on a GPU, through a process that is replaced when a kernel crashes or hangs."""

import multiprocessing
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dispatch.backends import SPACE_SIZE, Call, Candidate, get_backend
from dispatch.backends.staleness import kernel_versions
from tuning_tables import Bucket, Config, Problem, Row, Table
from tuning_tables.keys import engine_of

from . import worker
from .builder import Builder
from .cases import tuning_of
from .measurer import Environment, GpuBusyError, GpuLostError, MeasureError, Measurer, Outcome, Status
from .rivals.precompile import RivalBuilder

_START_SECONDS = 180


class _WorkerLostError(Exception):
    def __init__(self, status: Status, message: str, culprit: int) -> None:
        self.status, self.message, self.culprit = status, message, culprit


class LiveMeasurer(Measurer):
    """A measurer that sends races to a worker process on one GPU, and blames a crash on the config that caused it."""

    compiles = True

    def __init__(
        self,
        index: int,
        environment: Environment,
        builder: Builder,
        *,
        factory: worker.RacerFactory = worker.open_racer,
        patience_seconds: float = 30,
        rival_builder: RivalBuilder | None = None,
    ) -> None:
        self.environment, self._rival_builder = environment, rival_builder
        self._index, self._builder, self._factory, self._patience = index, builder, factory, patience_seconds
        self._lock = threading.Lock()
        self._closed = self._ready = False
        self._table = Table("sweep", environment.device, environment.limits)
        self._sent: Table | None = None
        """`_table` holds the rows of `use_rows`, and `_sent` is the version of it that the process has."""
        self._start()

    def race(self, problem: Problem, configs: Sequence[Config], rounds: int) -> list[Outcome]:
        builds = [self._builder.submit(config, Call.contiguous(problem)) for config in configs]
        if engine_of(problem.dims):  # or the measuring process would compile it, while the GPU waits
            for _, own in self.own_configs(problem, Bucket(problem.m, problem.m)):
                self._builder.submit(own, Call.contiguous(problem)).result()
        outcomes = {
            config: Outcome(config, Status.UNBUILT, message=fault)
            for config, build in zip(configs, builds, strict=True)
            if (fault := build.result().fault)
        }
        outcomes |= self._race(problem, [config for config in configs if config not in outcomes], rounds)
        return [outcomes[config] for config in configs]

    def space(self, problem: Problem, backend: str, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        if not get_backend(backend).space_needs_gpu():
            return super().space(problem, backend, size)
        try:
            return list(self._ask(self._patience, "space", problem, backend, size))
        except _WorkerLostError:
            return []

    def own_configs(self, problem: Problem, bucket: Bucket) -> Sequence[tuple[Bucket, Config]]:
        try:
            return list(self._ask(_START_SECONDS, "own_configs", problem, bucket))
        except _WorkerLostError as loss:
            raise MeasureError(f"{problem}: the engine cannot be asked for its config: {loss.message}") from None

    def kernel_versions(self, problem: Problem, config: Config) -> Mapping[str, str]:
        return kernel_versions(config, problem, self.environment.limits)

    def use_rows(self, rows: Sequence[Row]) -> None:
        with self._lock:
            self._table = self._table.with_rows(rows)

    def expect(self, problem: Problem, configs: Sequence[Config]) -> None:
        if self._rival_builder:
            self._rival_builder.expect(problem)
        for config in configs:
            self._builder.submit(config, Call.contiguous(problem), urgent=False)

    def close(self) -> None:
        self._closed = True
        self._process.kill()
        self._process.join(10)

    def _race(self, problem: Problem, configs: list[Config], rounds: int) -> dict[Config, Outcome]:
        if not configs:
            return {}
        each_round = tuning_of(problem.op).longest_round_seconds(problem, self.environment.limits.l2_bytes)
        seconds = self._patience + (len(configs) + 2) * (rounds + 2) * each_round
        self.prepare(problem, _START_SECONDS + seconds)
        try:
            return dict(zip(configs, self._ask(seconds, "race", problem, configs, rounds), strict=True))
        except _WorkerLostError as loss:
            if loss.culprit == worker.NOBODY and len(configs) > 1:  # it happened while all ran: try each alone
                return {config: self._race(problem, [config], rounds)[config] for config in configs}
            culprit = configs[max(loss.culprit, 0)]
            rest = self._race(problem, [config for config in configs if config != culprit], rounds)
            return rest | {culprit: Outcome(culprit, loss.status, message=loss.message)}

    def prepare(self, problem: Problem, seconds: float) -> None:
        """Set up a problem's baselines before any config runs, so that a slow engine is not taken for a hung config."""
        with suppress(_WorkerLostError):  # the process may have been lost before, so a new one gets a second try
            self._ask(seconds, "race", problem, [], 0)
            return
        try:
            self._ask(seconds, "race", problem, [], 0)
        except _WorkerLostError as loss:
            raise MeasureError(f"{problem}: the fallback or an engine's kernel fails: {loss.message}") from None

    def _ask(self, seconds: float, *request: object) -> Any:
        with self._lock:
            if not self._ready:
                try:
                    self._answer(_START_SECONDS)
                except _WorkerLostError as loss:
                    self._closed = True
                    raise GpuLostError(f"GPU {self._index} cannot be used: {loss.message}") from None
                self._ready = True
            self._running.value = worker.NOBODY
            try:
                if self._sent is not self._table and self._table.rows:
                    self._answer(self._patience, ("use_table", self._table))
                    self._sent = self._table
                return self._answer(seconds, request)
            except _WorkerLostError:
                self._process.kill()
                self._process.join(30)
                self._start()
                raise

    def _answer(self, seconds: float, request: tuple[object, ...] = ()) -> Any:
        try:
            if request:
                self._pipe.send(request)
            kind, value = self._pipe.recv() if self._pipe.poll(seconds) else ("hung", f"no answer in {seconds:.0f} s")
        except (EOFError, OSError):
            kind, value = "fatal", "the measuring process died"
        if self._closed:
            raise GpuLostError(f"GPU {self._index} is no longer in use")
        if kind == "error":
            raise MeasureError(value)
        if kind == "busy":
            raise GpuBusyError(value)
        if kind != "ok":
            raise _WorkerLostError(Status.HUNG if kind == "hung" else Status.CRASHED, value, self._running.value)
        return value

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._running = context.RawValue("i", worker.NOBODY)
        arguments = (far_end, self._running, self._factory, self._index, self.environment.limits)
        self._process = context.Process(target=worker.serve, args=arguments, daemon=True)
        self._process.start()
        far_end.close()
        self._ready, self._sent = False, None
