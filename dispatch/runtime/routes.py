"""Choosing a call's route. All of this happens once for each problem and layout, not for each call."""

from collections.abc import Hashable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from tuning_tables import Config, GemmDispatchError, Match, Op, Problem, TorchConfig, WeightKey
from tuning_tables.keys import dims_text, engine_of
from tuning_tables.misses import Miss
from tuning_tables.ops import MAX_DIMENSION, TUNABLE_OPS
from tuning_tables.policy import GUESSED, as_called

from ..backends import Call, Launch, best_guess, get_backend
from ..backends.building import pending_build
from ..backends.families import calls_of
from ..cuda import driver
from ..logs import warn_once
from ..telemetry.records import Tally
from . import state
from .route import ExpertRoute, KernelRoute, Route
from .target import Target

MAX_ROUTERS = 32_768


class Request(NamedTuple):
    """What a call's shapes, dtype and device say."""

    weight: WeightKey
    m: int
    device: torch.device
    flaw: str | None = None
    """Why no row could serve it."""
    adapted_op: Op | None = None
    """Its op, where torch's own call takes its operands only once they are adapted."""
    call: Call | None = None
    """Its call for contiguous operands, where the problem alone does not say which kernel to build."""
    constant: bool = False
    """Whether the caller promises that no kernel which may still be running writes the weight."""


class Router:
    """The routes of one problem on one GPU, by the layout of the operands."""

    __slots__ = (
        "_decision",
        "_device",
        "_guess_at",
        "_request",
        "_runtime",
        "adapted_op",
        "fallback",
        "raced_forms",
        "routes",
        "torch_wins",
    )

    def __init__(self, now: state.Runtime, request: Request | None) -> None:
        self._runtime, self.adapted_op = now, request.adapted_op if request else None
        self.routes: dict[Hashable, Route] = {}
        self.fallback: Route | None = Route(Tally())
        """The route of all its calls, where none of them can reach a kernel of ours."""
        self.torch_wins = False
        self.raced_forms: dict[Hashable, bool] = {}
        """Where torch wins: by the operands' layout, whether its race stands for such a call."""
        if request is None or now.settings.disable or not all(map(_is_extent, (request.m, *request.weight.shape))):
            return  # not counted: torch gives the empty result, or the error
        on_gpu = _is_gpu(request.device)
        called = as_called(request.weight, chained=request.constant, batch_invariant=now.settings.batch_invariant)
        index, choice = now.choose(request.device.index if on_gpu else request.device.type, called, request.m)
        weight, decision, guess_m = choice
        self._request, self._device, self._decision = request._replace(weight=weight), index.device, decision
        self._guess_at = guess_m if on_gpu else None
        if request.flaw or weight.op not in TUNABLE_OPS:
            self.fallback = self.missed(request.flaw or f"there are no kernels for {weight.op}")
        elif not on_gpu:
            self.fallback = self.missed(f"the tensors are on the {request.device.type}", curable=True)
        elif not engine_of(weight.dims) and (
            fault := calls_of(Op(weight.op).family).gpu_fault(driver.gpu(request.device.index).limits)
        ):
            self.fallback = self.missed(fault)
        elif choice.torch_wins:
            self.fallback = Route(now.records.hit(self._device, decision.matches[0], decision))
            self.torch_wins = True
        elif decision.hit or self._guess_at:
            self.fallback = None
        else:
            self.fallback = self.missed(decision.reason, curable=not decision.lost)
        if self.fallback:
            self.fallback.is_final = True
        if on_gpu and weight.op in TUNABLE_OPS and not engine_of(weight.dims):  # the engine builds its own kernel
            now.wanted.add((request.device.index, called, request.m, request.call))

    @property
    def problem(self) -> Problem:
        return Problem.of(self._request.weight, self._request.m)

    def add(self, layout: Hashable, target: Target | str) -> Route:
        """For the calls with these strides, dtypes and extras. A text for `target` says why no kernel can run them."""
        try:
            route = self.missed(target) if isinstance(target, str) else self._first_that_runs(layout, target)
        except _StillBuildingError as waiting:
            route = self.routes[layout] = self.missed("its kernel is still being built")
            waiting.build.add_done_callback(lambda _: self.routes.pop(layout, None))
            return route
        return self.routes.setdefault(layout, route)

    def hand_over(self) -> Config | None:
        """Count a call of an engine's own kernel, and give the config of its row. None is a miss."""
        if self.fallback:
            self.fallback.count()
            return None
        match = self._decision.matches[0]
        (self.routes.get(()) or self.routes.setdefault((), self._hit(match))).count()
        return match.row.config

    def missed(self, reason: str, *, curable: bool = False) -> Route:
        if reason not in self.routes:
            (weight, m, device, *_), settings = self._request, self._runtime.settings
            miss = Miss.of(weight, device=self._device, m=m, reason=" ".join(reason.split())[:200], curable=curable)
            strict = settings.on_miss == "error" or settings.batch_invariant
            cure = f"; tune it with: {miss.cure}" if miss.cure else ""
            problem = f"{weight.op} M={m} N={weight.n} K={weight.k}{dims_text(weight.dims)}"
            self.routes[reason] = Route(
                self._runtime.records.miss(miss),
                watches_capture=self._runtime.reports_misses and _is_gpu(device),
                complaint=f"{problem} missed: {reason}{cure}" if strict else "",
            )
        return self.routes[reason]

    def _first_that_runs(self, layout: Hashable, target: Target) -> Route:
        reason, gpu = self._decision.reason, driver.gpu(self._request.device.index)
        call = target.call._replace(constant_weights=self._request.constant)
        kind = KernelRoute if call.family_args is None else ExpertRoute

        def launching(counting: Route, launch: Launch) -> Route:
            return kind(counting, launch, target, gpu.index, self.missed, partial(self._give_up, layout))

        for match in self._decision.matches:
            config = match.row.config
            launch = None if isinstance(config, TorchConfig) else self._prepare(config, call, gpu)
            if not isinstance(launch, str):
                return launching(self._hit(match), launch) if launch else self._hit(match)
            reason = launch
        guess = best_guess(self.problem._replace(m=self._guess_at), gpu.limits) if self._guess_at else None
        launch = self._prepare(guess, call, gpu) if guess else None
        reason = f"{GUESSED}: {reason}" if callable(launch) else reason
        missed = self.missed(reason, curable=not self._decision.hit)  # or a server would take the row for its cure
        return launching(missed, launch) if callable(launch) else missed

    def _hit(self, match: Match) -> Route:
        tally = self._runtime.records.hit(self._device, match, self._decision)
        return Route(tally, watches_capture=bool(self._runtime.fleets))

    def _prepare(self, config: Config, call: Call, gpu: driver.Gpu) -> Launch | str:
        """Or why the config cannot run the call."""
        settings = self._runtime.settings
        try:
            impatient = settings.background_compile and not settings.batch_invariant
            if impatient and (build := pending_build(config, call, gpu.limits)):
                raise _StillBuildingError(build)
            return get_backend(config.backend).prepare(config, call, gpu.index, gpu.limits)
        except GemmDispatchError as error:
            warn_once(f"a kernel cannot be used, so its calls fall back: {error}")
            return f"its row cannot run: {error}"

    def _give_up(self, layout: Hashable, error: Exception) -> Route:
        warn_once(f"a kernel failed to launch, so torch runs its calls: {error}")
        route = self.routes[layout] = self.missed(f"its kernel failed to launch: {error}")
        return route


class _StillBuildingError(Exception):
    def __init__(self, build: Future[Any]) -> None:
        self.build = build


def add_router(key: Hashable, request: Request | None, constant: bool = False) -> Router:
    """`key` is whatever the family reads from a call to tell its problem. Later calls find the router in `ROUTERS`."""
    now = state.current()
    with now.lock:
        if len(state.ROUTERS) >= MAX_ROUTERS:
            state.ROUTERS.clear()
            now.wanted.clear()
        now.remember(state.ROUTERS, key, router := Router(now, request and request._replace(constant=constant)))
        return router


def _is_extent(size: object) -> bool:
    """A nested tensor's sizes are symbols."""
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
