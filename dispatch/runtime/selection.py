"""Selecting the kernel for a call. This happens once for each problem and layout, and not for each call."""

from collections.abc import Hashable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from tuning_tables import Config, GemmDispatchError, Match, Op, Problem, TorchConfig, WeightKey
from tuning_tables.keys import ENGINES, dims_text, engine_of
from tuning_tables.misses import MAX_RIVALS, Miss
from tuning_tables.ops import MAX_DIMENSION, TUNABLE_OPS
from tuning_tables.policy import GUESSED, as_called, displaced, gain

from ..backends import BACKEND_NAMES, Call, Launch, best_guess, get_backend
from ..backends.building import pending_build
from ..backends.families import calls_of
from ..cuda import driver
from ..logs import warn_once
from . import state
from .launch import UNCOUNTED, BoundKernel, Handler
from .target import Target

MAX_SELECTORS = 32_768


class Request(NamedTuple):
    """The problem that a call's shapes, dtype and device pose."""

    weight: WeightKey
    m: int
    device: torch.device
    flaw: str | None = None
    """Why no row could serve the call."""
    adapted_op: Op | None = None
    """The call's op, if its operands must be adapted before torch's own call takes them."""
    call: Call | None = None
    """The `Call` for contiguous operands, if the problem alone does not say which kernel to build."""


class Selector:
    """The policy's choice for one problem on one GPU, and a handler for each layout of its operands."""

    def __init__(self, now: state.Runtime, request: Request | None, constant: bool) -> None:
        """`constant` promises that no kernel which may still be running writes the weight."""
        self._runtime, self._constant, self.adapted_op = now, constant, request.adapted_op if request else None
        self.handlers: dict[Hashable, Handler] = {}
        self.fallback: Handler | None = UNCOUNTED
        """The handler of every call, if no layout can reach a kernel of ours."""
        self.torch_wins = False
        """Whether its calls are hits of a row that says to run the op's fallback."""
        if request is None or now.settings.disable or not all(map(_is_extent, (request.m, *request.weight.shape))):
            return
        on_gpu = _is_gpu(request.device)
        called = as_called(request.weight, chained=constant, batch_invariant=now.settings.batch_invariant)
        index, self._choice = now.choose(request.device.index if on_gpu else request.device.type, called, request.m)
        weight, decision, guess_m = self._choice
        self._request, self._index, self._called = request._replace(weight=weight), index, called
        if request.flaw or weight.op not in TUNABLE_OPS:
            self.fallback = self.missed(request.flaw or f"there are no kernels for {weight.op}")
        elif not on_gpu:
            self.fallback = self.missed(f"the tensors are on the {request.device.type}", curable=True)
        elif not engine_of(weight.dims) and (
            fault := calls_of(Op(weight.op).family).gpu_fault(driver.gpu(request.device.index).limits)
        ):
            self.fallback = self.missed(fault)
        elif self._choice.torch_wins:
            self.fallback, self.torch_wins = self._hit(decision.matches[0]), True
        elif decision.hit or guess_m:
            self.fallback = None
        else:
            self.fallback = self.missed(decision.reason, curable=not decision.lost)
        if on_gpu and weight.op in TUNABLE_OPS and not engine_of(weight.dims):  # the engine builds its own kernel
            now.wanted.add((request.device.index, called, request.m, request.call))

    @property
    def problem(self) -> Problem:
        return Problem.of(self._request.weight, self._request.m)

    @property
    def may_write_output_early(self) -> bool:
        """Whether a row or a guess may select a config that writes the output before its last kernel."""
        configs = (match.row.config for match in self._choice.decision.matches)
        ours = (each for each in configs if each.backend in BACKEND_NAMES)
        return bool(self._choice.guess_m) or any(get_backend(each.backend).writes_output_early(each) for each in ours)

    def add(self, layout: Hashable, target: Target | str) -> Handler:
        """Return a new handler for the calls of one layout. A text for `target` says why no kernel can run them."""
        try:
            handler = self.missed(target) if isinstance(target, str) else self._first_that_runs(layout, target)
        except _StillBuildingError as waiting:
            handler = self.handlers[layout] = self.missed("its kernel is still being built")
            waiting.build.add_done_callback(lambda _: self._replace(layout, None))
            return handler
        return self.handlers.setdefault(layout, handler)

    def engine_config(self) -> Config | None:
        """Count a call of an engine's own kernel, and return the config of its row. None is a miss."""
        if self.fallback:
            self.fallback.count()
            return None
        match = self._choice.decision.matches[0]
        (self.handlers.get(()) or self.handlers.setdefault((), self._hit(match))).count()
        return match.row.config

    def missed(self, reason: str, *, curable: bool = False) -> Handler:
        """Return the handler that counts this problem's misses for one reason. `curable` means that a sweep helps."""
        if reason not in self.handlers:
            (weight, m, device, *_), settings = self._request, self._runtime.settings
            rivals = displaced(self._index, weight, m)[:MAX_RIVALS] if self._index.rival in ENGINES else ()
            told = " ".join(reason.split())[:200]
            weight = self._called  # so that a sweep makes the rows that such a call tries first
            miss = Miss.of(weight, device=self._index.device, m=m, reason=told, curable=curable, rivals=rivals)
            strict = settings.on_miss == "error" or settings.batch_invariant
            cure = f"; tune it with: {miss.cure}" if strict and miss.cure else ""
            problem = f"{weight.op} M={m} N={weight.n} K={weight.k}{dims_text(weight.dims)}"
            self.handlers[reason] = Handler(
                self._runtime.records.miss(miss),
                watches_capture=self._runtime.reports_misses and _is_gpu(device),
                complaint=f"{problem} missed: {reason}{cure}" if strict else "",
            )
        return self.handlers[reason]

    def _first_that_runs(self, layout: Hashable, target: Target) -> Handler:
        """Try the matching rows in order, and then any guess."""
        (_, decision, guess_m), gpu = self._choice, driver.gpu(self._request.device.index)
        reason, call = decision.reason, target.call._replace(constant_weights=self._constant)

        def bound(counted_as: Handler, launch: Launch) -> Handler:
            on_failure = partial(self._give_up, layout)
            return BoundKernel(counted_as, launch, target.operands, gpu.index, self.missed, on_failure)

        for match in decision.matches:
            config = match.row.config
            launch = None if isinstance(config, TorchConfig) else self._prepare(config, call, gpu)
            if not isinstance(launch, str):
                return bound(self._hit(match), launch) if launch else self._hit(match)
            reason = launch
        guess = best_guess(self.problem._replace(m=guess_m), gpu.limits) if guess_m else None
        launch = self._prepare(guess, call, gpu) if guess else None
        reason = f"{GUESSED}: {reason}" if callable(launch) else reason
        missed = self.missed(reason, curable=not decision.hit)  # or a server would take the row for its cure
        return bound(missed, launch) if callable(launch) else missed

    def _hit(self, match: Match) -> Handler:
        speedup = partial(gain, self._index, match.row, self._request.weight, self._request.m)
        tally = self._runtime.records.hit(self._index.device, match, self._choice.decision, speedup)
        return Handler(tally, watches_capture=bool(self._runtime.fleets))

    def _prepare(self, config: Config, call: Call, gpu: driver.Gpu) -> Launch | str:
        """Return the config's launch for a call, or why it cannot run that call."""
        settings = self._runtime.settings
        try:
            impatient = settings.background_compile and not settings.batch_invariant
            if impatient and (build := pending_build(config, call, gpu.limits)):
                raise _StillBuildingError(build)
            return get_backend(config.backend).prepare(config, call, gpu.index, gpu.limits)
        except GemmDispatchError as error:
            warn_once(f"a kernel cannot be used, so its calls fall back: {error}")
            return f"its row cannot run: {error}"

    def _give_up(self, layout: Hashable, error: Exception) -> Handler:
        warn_once(f"a kernel failed to launch, so torch runs its calls: {error}")
        self._replace(layout, handler := self.missed(f"its kernel failed to launch: {error}"))
        return handler

    def _replace(self, layout: Hashable, handler: Handler | None) -> None:
        """Change a layout's handler, or with None have it selected again. The engines' ops may hold the old one."""
        if handler:
            self.handlers[layout] = handler
        else:
            self.handlers.pop(layout, None)
        state.BINDINGS.clear()


class _StillBuildingError(Exception):
    def __init__(self, build: Future[Any]) -> None:
        self.build = build


def add_selector(key: Hashable, request: Request | None, constant: bool = False) -> Selector:
    """Return a new selector, which later calls find in `SELECTORS`. `key` is what the op reads to tell its problem."""
    now = state.current()
    with now.lock:
        if len(state.SELECTORS) >= MAX_SELECTORS:
            state.SELECTORS.clear()
            now.wanted.clear()
        now.remember(state.SELECTORS, key, selector := Selector(now, request, constant))
        return selector


def _is_extent(size: object) -> bool:
    """Return whether a size is one that a kernel can take. A nested tensor's sizes are symbols."""
    return type(size) is int and 0 < size <= MAX_DIMENSION


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and _driver_works()


@cache
def _driver_works() -> bool:
    try:
        return bool(driver.api())
    except GemmDispatchError as error:
        warn_once(f"all calls go to torch: {error}")
        return False
