"""Checking and timing configs on the GPU, in this process. A kernel that crashes takes the process with it."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TypeVar

import torch

from dispatch.backends import Call, get_backend
from dispatch.backends.engine_moe.backend import own_configs
from dispatch.cuda import driver
from dispatch.errors import BuildError, CudaError, UnsupportedCallError
from tuning_tables import Bucket, Config, DeviceLimits, Problem, TorchConfig
from tuning_tables.buckets import DECODE_UP_TO
from tuning_tables.keys import is_chained

from .cases import case_maker_of
from .cases.base import Case, CaseMaker, Gemm, Verdict
from .chained_norm import norm_before
from .measurer import FINAL_ROUNDS, GpuBusyError, MeasureError, Outcome, Status
from .pairing import paired
from .rivals.check import checked_rivals
from .scoring import WalkTimes, score
from .timer import GraphTimer

_KEPT_WEIGHTS, _KEPT_PROBLEMS = 3, 6
_SLOW_TORCH_ROUNDS = 3
_TORCH = TorchConfig()
_PROBE_EVERY_SECONDS, _BUSY_PAUSE_SECONDS, _BUSY_SECONDS = 0.25, 0.05, 10

_Times = TypeVar("_Times")
_Graphs = Mapping[str, torch.cuda.CUDAGraph]
"""One contender's CUDA graphs, by the name of the walk."""


@dataclass
class _Prepared:
    """One problem's case, with the error and the graphs of each config that has passed its check."""

    case: Case
    errors: dict[Config, float]
    rivals: dict[str, _Graphs] = field(default_factory=dict)
    graphs: dict[Config, _Graphs] = field(default_factory=dict)
    """The first is the pacer, which runs in every race so that races compare. It is torch, unless torch is slow."""
    slow_torch_us: dict[str, float] = field(default_factory=dict)
    pacer_us: dict[str, float] = field(default_factory=dict)
    """The pacer's time on each walk in its first race."""
    gemms: list[Gemm] = field(default_factory=list)
    """The contenders, which keep their graphs' tensors alive. A graph holds only addresses."""

    def torch_times(self, walk: str, times: Mapping[Config, Sequence[float]], rounds: int) -> Sequence[float]:
        """Return torch's time in each round. A slow torch is timed once, and assumed to drift as the pacer does."""
        if not self.slow_torch_us:
            return times[_TORCH]
        paces = next(iter(times.values()), None)
        if paces is None:
            return [self.slow_torch_us[walk]] * rounds
        first_us = self.pacer_us.setdefault(walk, statistics.median(paces))
        return [self.slow_torch_us[walk] * pace / first_us for pace in paces]


class Racer:
    """Runs races on one GPU. A race checks each config's output, then times the configs and baselines interleaved."""

    def __init__(
        self, index: int, limits: DeviceLimits | None = None, timer: GraphTimer | None = None, *, alone: bool = False
    ) -> None:
        """`limits` are those to build kernels for, if they are not the GPU's own. `alone` is as in `RaceOptions`."""
        self._alone, self._probed_at = alone, -_PROBE_EVERY_SECONDS
        self._index, self._limits = index, limits or driver.gpu(index).limits
        self.timer = timer or GraphTimer(index)
        self._makers: dict[Hashable, CaseMaker] = {}
        self._prepared = lru_cache(_KEPT_PROBLEMS)(self._prepare)
        self._norm_before = cache(norm_before)  # graphs hold only the addresses of its tensors

    def case(self, problem: Problem) -> Case:
        """Return a problem's case. The tensors of the last few weights are kept."""
        kind = case_maker_of(problem.op)
        maker = self._makers.pop(key := (kind, kind.key(problem)), None)
        if maker is None:
            if len(self._makers) >= _KEPT_WEIGHTS:
                self._prepared.cache_clear()
                del self._makers[next(iter(self._makers))]
            maker = kind(problem, self.timer.l2_bytes, self.timer.device)
        self._makers[key] = maker
        return maker.case(problem)

    def gemm(self, case: Case, config: Config) -> Gemm:
        """Return the contender that runs a config on the case's tensors."""
        if isinstance(config, TorchConfig):
            return case.torch_gemm()
        launch = get_backend(config.backend).prepare(config, Call.contiguous(case.problem), self._index, self._limits)
        return case.kernel_gemm(launch, self.timer.stream)

    def check(self, case: Case, gemm: Gemm) -> Verdict:
        return case.check(gemm, self._replayer)

    def check_returned(self, case: Case, gemm: Gemm) -> Verdict:
        return case.check_returned(gemm, self._replayer)

    def rivals(self, case: Case) -> dict[str, Gemm]:
        """Return the installed rivals that run the case and pass its check, by name."""
        return checked_rivals(case.for_rivals(self._limits.arch), self._replayer)

    def _replayer(self, gemm: Gemm, step: object) -> Callable[[], object]:
        return self.timer.capture(gemm, [step]).replay

    def race(
        self,
        problem: Problem,
        configs: Sequence[Config],
        rounds: int,
        announce: Callable[[int | None], None] = lambda _: None,
    ) -> list[Outcome]:
        """Return each config's outcome.

        `announce` gets the index of each config just before its first run, and None before they all run together.
        """
        prepared = self._prepared(problem)
        if not configs:
            return []
        failures: dict[Config, Outcome] = {}
        for at, config in enumerate(configs):
            if config not in prepared.errors:
                announce(at)
                if failure := self._admit(prepared, config):
                    failures[config] = failure
        announce(None)
        pacer = list(prepared.graphs)[:1]
        racing = list(dict.fromkeys([*pacer, *(config for config in configs if config in prepared.graphs)]))
        rivals = prepared.rivals if rounds >= FINAL_ROUNDS or _TORCH in configs else {}  # not while screening
        walks = self._undisturbed(
            lambda: [self._time(prepared, walk, racing, rivals, rounds) for walk in prepared.case.walks], rounds
        )
        return [failures.get(config) or score(config, walks, prepared.errors[config], rounds) for config in configs]

    def time_slow_torch(self, case: Case) -> dict[str, float]:
        """Return torch's time on the first step of each walk."""
        gemm, steps = case.torch_gemm(), [walk[0] for walk in case.walks.values()]
        gemm(steps[0])
        times = self.timer.race([self.timer.capture(gemm, [step]) for step in steps], 1, _SLOW_TORCH_ROUNDS)
        return dict(zip(case.walks, map(statistics.median, times), strict=True))

    def _undisturbed(self, measure: Callable[[], _Times], rounds: int) -> _Times:
        """Return what `measure` does. If this racer must be alone, repeat it until no other process disturbs it.

        Every race whose times a row may store is checked, and the short ones a few times a second.
        """
        if not self._alone or (rounds < FINAL_ROUNDS and time.monotonic() < self._probed_at + _PROBE_EVERY_SECONDS):
            return measure()
        times: _Times | None = measure()
        deadline = time.monotonic() + _BUSY_SECONDS
        while times is None or self.timer.is_shared():
            if time.monotonic() > deadline:
                raise GpuBusyError("another process is using the GPU, which would spoil the times")
            time.sleep(_BUSY_PAUSE_SECONDS)
            times = None if self.timer.is_shared() else measure()
        self._probed_at = time.monotonic()
        return times

    def _time(
        self, prepared: _Prepared, walk: str, racing: Sequence[Config], rivals: Mapping[str, _Graphs], rounds: int
    ) -> WalkTimes:
        graphs = [prepared.graphs[config][walk] for config in racing]
        control = graphs[: rounds >= FINAL_ROUNDS]
        if prepared.case.problem.m <= DECODE_UP_TO:  # larger GEMMs run into the power limit, as they do in a model
            self.timer.wait_for_clock()
        everyone = [*graphs, *(each[walk] for each in rivals.values()), *control]
        times = self.timer.race(everyone, len(prepared.case.walks[walk]), rounds)
        by_config: dict[Config, Sequence[float]] = dict(zip(racing, times, strict=False))
        by_config[_TORCH] = prepared.torch_times(walk, by_config, rounds)
        off = abs(paired(times[-1], times[0]).speedup - 1) if control else 0.0
        return WalkTimes(by_config[_TORCH], by_config, dict(zip(rivals, times[len(racing) :], strict=False)), off)

    def _prepare(self, problem: Problem) -> _Prepared:
        """Make a problem's case, and check and capture its baseline and rivals."""
        try:
            case = self.case(problem)
            error = case.torch_error
        except (RuntimeError, ValueError) as refusal:
            cause = "it does not fit" if isinstance(refusal, torch.OutOfMemoryError) else "torch's own call fails"
            raise MeasureError(f"{problem}: {cause}: {str(refusal).splitlines()[0]}") from None
        if not error < 0.1:
            raise MeasureError(f"{problem}: torch's own result is wrong, with a relative error of {error:.3f}")
        prepared = _Prepared(case, {_TORCH: error})
        for _, own in own_configs(problem, Bucket(problem.m, problem.m)):  # it races in torch's place
            if failure := self._admit(prepared, own):
                raise MeasureError(f"{problem}: the engine's own config, {own.summary()}, fails: {failure.message}")
            prepared.errors[_TORCH], prepared.graphs[_TORCH] = prepared.errors.pop(own), prepared.graphs.pop(own)
            return prepared
        prepared.rivals = {name: self._capture(prepared, rival) for name, rival in self.rivals(case).items()}
        if case.slow_torch:
            prepared.slow_torch_us = self._undisturbed(lambda: self.time_slow_torch(case), FINAL_ROUNDS)
        else:
            prepared.graphs[_TORCH] = self._capture(prepared, case.torch_gemm())
        return prepared

    def _admit(self, prepared: _Prepared, config: Config) -> Outcome | None:
        """Build, check and capture a config. Return its outcome if it fails, or else None."""
        try:
            gemm = self.gemm(prepared.case, config)
            error, fault = self.check(prepared.case, gemm)
        except BuildError as refusal:
            return Outcome(config, Status.UNBUILT, message=str(refusal))
        except (UnsupportedCallError, CudaError) as refusal:
            torch.cuda.synchronize()  # raises if the fault has corrupted the context
            return Outcome(config, Status.REFUSED, message=str(refusal))
        if fault:
            return Outcome(config, Status.WRONG, error=error, message=fault)
        prepared.graphs[config], prepared.errors[config] = self._capture(prepared, gemm), error
        return None

    def _capture(self, prepared: _Prepared, gemm: Gemm) -> _Graphs:
        case = prepared.case
        prepared.gemms.append(gemm)
        before = [self._norm_before(case.problem.m, self.timer.device)] if is_chained(case.problem.dims) else []
        return {name: self.timer.capture(gemm, walk, *before) for name, walk in case.walks.items()}
