"""Races on the card, in this process. A kernel that crashes takes the process with it."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch

from dispatch.backends import Call, get_backend
from dispatch.cuda import driver
from dispatch.errors import BuildError, CudaError, UnsupportedCallError
from tuning_tables import Config, DeviceLimits, Problem, TorchConfig
from tuning_tables.buckets import DECODE_UP_TO

from .check import Checker
from .measurer import FINAL_ROUNDS, MeasureError, Outcome, Status
from .operands import Case, OperandKey, Operands
from .pairing import paired
from .rivals import rival_products
from .timer import GraphTimer, Product

_KEPT_WEIGHTS, _KEPT_PROBLEMS = 3, 6


@dataclass
class _Prepared:
    """One problem, and the graph and error of each config that has passed the check on it."""

    case: Case
    torch_error: float
    passed: dict[Config, tuple[torch.cuda.CUDAGraph, float]]
    rivals: dict[str, torch.cuda.CUDAGraph]


class Racer:
    def __init__(self, index: int, limits: DeviceLimits | None = None) -> None:
        """`limits` are those that kernels are built for, where they are not the card's own."""
        torch.cuda.set_device(index)
        self._index, self._l2_bytes = index, driver.card(index).limits.l2_bytes
        self._limits = limits or driver.card(index).limits
        self.timer, self.checker = GraphTimer(self._l2_bytes), Checker(index)
        self._operands: dict[OperandKey, Operands] = {}
        self._prepared = lru_cache(_KEPT_PROBLEMS)(self._prepare)

    def case(self, problem: Problem) -> Case:
        key = OperandKey.of(problem)
        operands = self._operands.pop(key, None)
        if operands is None:
            if len(self._operands) >= _KEPT_WEIGHTS:
                self._prepared.cache_clear()
                del self._operands[next(iter(self._operands))]
            operands = Operands(key, self._l2_bytes)
        self._operands[key] = operands
        return operands.case(problem)

    def product(self, case: Case, config: Config) -> Product:
        if isinstance(config, TorchConfig):
            return partial(case.torch_call, out=case.d)
        launch = get_backend(config.backend).prepare(config, Call.dense(case.problem), self._index, self._limits)
        a, d, stream = case.a.data_ptr(), case.d.data_ptr(), torch.cuda.current_stream().cuda_stream
        scale_a, scale_w = (0 if scale is None else scale.data_ptr() for scale in (case.scale_a, case.scale_w))
        if case.problem.op.is_mx:
            to_scales = case.mx_parts(case.weights[0])[0].nbytes
            return lambda weight: launch(stream, a=a, w=weight.data_ptr(), d=d, scale_w=weight.data_ptr() + to_scales)
        return lambda weight: launch(stream, a=a, w=weight.data_ptr(), d=d, scale_a=scale_a, scale_w=scale_w)

    def race(
        self,
        problem: Problem,
        configs: Sequence[Config],
        rounds: int,
        announce: Callable[[int | None], None] = lambda _: None,
    ) -> list[Outcome]:
        """`announce` is told which config is about to run for the first time, and None before all run together."""
        prepared = self._prepared(problem)
        failures: dict[Config, Outcome] = {}
        for at, config in enumerate(configs):
            if config not in prepared.passed:
                announce(at)
                if failure := self._admit(prepared, config):
                    failures[config] = failure
        announce(None)
        field = list(dict.fromkeys([TorchConfig(), *(config for config in configs if config not in failures)]))
        graphs = [prepared.passed[config][0] for config in field]
        controlled = rounds >= FINAL_ROUNDS
        rivals = prepared.rivals if controlled or TorchConfig() in configs else {}  # not while screening
        if problem.m <= DECODE_UP_TO:  # larger products run into the power limit, as they do in a model
            self.timer.wait_for_clock()
        times = self.timer.race([*graphs, *rivals.values(), *graphs[:controlled]], len(prepared.case.weights), rounds)
        baseline_us = statistics.median(times[0])
        control = abs(paired(times[-1], times[0]).speedup - 1) if controlled else 0.0
        rival_times = zip(rivals, times[len(field) :], strict=False)
        rivals_us = {name: baseline_us / paired(own, times[0]).speedup for name, own in rival_times} or None
        outcomes = dict(failures)
        for config, own in zip(field, times, strict=False):
            speedup, noise = paired(own, times[0])
            error = prepared.passed[config][1]
            outcomes[config] = Outcome(
                config, Status.OK, baseline_us / speedup, baseline_us, max(noise, control), error, rounds, "", rivals_us
            )
        return [outcomes[config] for config in configs]

    def _prepare(self, problem: Problem) -> _Prepared:
        try:
            case = self.case(problem)
            product = self.product(case, TorchConfig())
            error = self.checker.compare(case, partial(product, case.weights[0])).error
        except (RuntimeError, ValueError) as refusal:
            cause = "it does not fit" if isinstance(refusal, torch.OutOfMemoryError) else "torch's own call fails"
            raise MeasureError(f"{problem}: {cause}: {str(refusal).splitlines()[0]}") from None
        if not error < 0.1:
            raise MeasureError(f"{problem}: torch's own result is wrong, with a relative error of {error:.3f}")
        rivals = {name: self.timer.capture(rival, case.weights) for name, rival in rival_products(case).items()}
        return _Prepared(case, error, {TorchConfig(): (self.timer.capture(product, case.weights), error)}, rivals)

    def _admit(self, prepared: _Prepared, config: Config) -> Outcome | None:
        case = prepared.case
        try:
            product = self.product(case, config)
            comparison = self.checker.compare(case, partial(product, case.weights[0]), prepared.torch_error)
        except BuildError as error:
            return Outcome(config, Status.UNBUILT, message=str(error))
        except (UnsupportedCallError, CudaError) as error:
            torch.cuda.synchronize()  # raises if the fault has spoilt the context
            return Outcome(config, Status.REFUSED, message=str(error))
        if fault := comparison.fault(prepared.torch_error, case.problem.m * case.problem.n):
            return Outcome(config, Status.WRONG, error=comparison.error, message=fault)
        prepared.passed[config] = self.timer.capture(product, case.weights), comparison.error
        return None
