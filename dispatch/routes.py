"""From a call's signature to the way it runs. All of this happens once for each signature, not for each call."""

from collections.abc import Hashable
from concurrent.futures import Future
from functools import cache
from typing import Any, NamedTuple

import torch

from tuning_tables import Config, DeviceLimits, GemmDispatchError, Op, TorchConfig
from tuning_tables.misses import Miss
from tuning_tables.ops import MAX_DIMENSION, TUNABLE_OPS

from . import runtime
from .backends import BACKEND_NAMES, Call, Launch, get_backend
from .background import pending_build
from .cuda import driver
from .errors import MissError
from .logs import warn_once
from .records import Tally

MAX_SLOTS = 32_768


class Target(NamedTuple):
    """What our kernels need of one call: its numbers, and the output to make."""

    call: Call
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Route:
    """One way for calls to go: to `launch`, or to torch where that is None."""

    __slots__ = ("complaint", "index", "launch", "tally", "target", "watched")

    def __init__(self, tally: Tally, *, watched: bool = False, complaint: str = "") -> None:
        self.tally, self.watched, self.complaint = tally, watched, complaint
        self.launch: Launch | None = None
        self.target: Target
        self.index = 0

    def note(self) -> None:
        self.tally.count += 1
        if self.watched and torch._C._cuda_isCurrentStreamCapturing():
            self.tally.captured += 1
        if self.complaint:
            raise MissError(self.complaint)


class Subject(NamedTuple):
    """What a call's shapes, dtype and device say."""

    op: str
    """An op's name, or else the dtype's."""
    m: int
    n: int
    k: int
    device: torch.device
    flaw: str | None = None
    """Why no row could serve it."""


class Slot:
    """The calls of one problem on one card. `only` is set where none of them can reach a kernel of ours."""

    __slots__ = ("_decision", "_device", "_runtime", "adapted_op", "only", "routes", "subject")

    def __init__(self, now: runtime.Runtime, subject: Subject | None, adapted_op: str | None = None) -> None:
        """`adapted_op` is the op, where torch's own call takes its scales only once they are adapted."""
        self._runtime, self.adapted_op = now, adapted_op
        self.routes: dict[Hashable, Route] = {}
        self.only: Route | None = Route(Tally())
        if subject is None or now.settings.disable or not all(map(_is_extent, subject[1:4])):
            return  # not counted: torch gives the empty result, or the error
        self.subject = subject
        place = subject.device.index if _is_card(subject.device) else subject.device.type
        index, self._decision = now.decide(place, subject[:4])
        self._device = index.device
        flaw = subject.flaw or (None if subject.op in TUNABLE_OPS else f"there are no kernels for {subject.op}")
        if flaw := flaw or now.settings.outraced(self._decision.row):
            self.only = self.missed(flaw)
        elif not _is_card(subject.device):
            self.only = self.missed(f"the tensors are on the {subject.device.type}", curable=True)
        elif self._decision.row and isinstance(self._decision.row.config, TorchConfig):
            self.only = Route(now.records.hit(self._device, self._decision.matches[0], self._decision))
        elif self._decision.hit or self._guesses:
            self.only = None
        else:
            self.only = self.missed(self._decision.reason, curable=True)

    def route(self, details: Hashable, target: Target | str) -> Route:
        """For the calls with these strides, dtypes and extras. A text for `target` says why no kernel can run them."""
        try:
            route = self.missed(target) if isinstance(target, str) else self._first_that_runs(target)
        except _StillBuildingError as waiting:
            route = self.routes[details] = self.missed("its kernel is still being built")
            waiting.build.add_done_callback(lambda _: self.routes.pop(details, None))
            return route
        return self.routes.setdefault(details, route)

    def missed(self, reason: str, *, curable: bool = False) -> Route:
        if reason not in self.routes:
            op, m, n, k, device, _ = self.subject
            settings = self._runtime.settings
            facts = {"curable": curable, "batch_invariant": settings.batch_invariant}
            miss = Miss(device=self._device, op=op, m=m, n=n, k=k, reason=" ".join(reason.split())[:200], **facts)
            strict = settings.on_miss == "error" or settings.batch_invariant
            cure = f"; tune it with: {miss.cure}" if miss.cure else ""
            self.routes[reason] = Route(
                self._runtime.records.miss(miss),
                watched=self._runtime.reports_misses and _is_card(device),
                complaint=f"{op} M={m} N={n} K={k} missed: {reason}{cure}" if strict else "",
            )
        return self.routes[reason]

    def give_up(self, details: Hashable, error: Exception) -> Route:
        """After a launch has failed."""
        warn_once(f"a kernel failed to launch, so torch serves its calls: {error}")
        route = self.routes[details] = self.missed(f"its kernel failed to launch: {error}")
        return route

    @property
    def _guesses(self) -> bool:
        return self._runtime.settings.on_miss == "heuristic" and not self._runtime.settings.batch_invariant

    def _first_that_runs(self, target: Target) -> Route:
        reason, card = self._decision.reason, driver.card(self.subject.device.index)
        for match in self._decision.matches:
            config = match.row.config
            launch = None if isinstance(config, TorchConfig) else self._prepare(config, target.call, card)
            if not isinstance(launch, str):
                tally = self._runtime.records.hit(self._device, match, self._decision)
                return _launching(Route(tally, watched=bool(self._runtime.fleets)), launch, target, card)
            reason = launch
        missed = self.missed(reason, curable=not self._decision.hit)  # or a server would take the row for its cure
        if self._guesses and (guess := _best_guess(target.call, card.limits)):
            launch = self._prepare(guess, target.call, card)
            if not isinstance(launch, str):
                return _launching(Route(missed.tally, watched=missed.watched), launch, target, card)
        return missed

    def _prepare(self, config: Config, call: Call, card: driver.Card) -> Launch | str:
        settings = self._runtime.settings
        try:
            impatient = settings.background_compile and not settings.batch_invariant
            if impatient and (build := pending_build(config, call, card.limits)):
                raise _StillBuildingError(build)
            return get_backend(config.backend).prepare(config, call, card.index, card.limits)
        except GemmDispatchError as error:
            warn_once(f"a kernel cannot be used, so its calls fall back: {error}")
            return f"its row cannot run: {error}"


class _StillBuildingError(Exception):
    def __init__(self, build: Future[Any]) -> None:
        self.build = build


def add_slot(key: Hashable, subject: Subject | None, adapted_op: str | None = None) -> Slot:
    now = runtime.current()
    with now.lock:
        if len(runtime.SLOTS) >= MAX_SLOTS:
            runtime.SLOTS.clear()
            now.wanted.clear()
        now.remember(runtime.SLOTS, key, slot := Slot(now, subject, adapted_op))
        if subject and subject.op in TUNABLE_OPS and _is_card(subject.device):
            now.wanted.add((subject.device.index, (Op(subject.op), *subject[1:4])))
        return slot


def _is_extent(size: object) -> bool:
    """A nested tensor's sizes are symbols."""
    return type(size) is int and 0 < size <= MAX_DIMENSION


def _is_card(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and _driver_works()


@cache
def _driver_works() -> bool:
    try:
        return bool(driver.api())
    except GemmDispatchError as error:
        warn_once(f"all calls go to torch: {error}")
        return False


def _launching(route: Route, launch: Launch | None, target: Target, card: driver.Card) -> Route:
    route.launch, route.target, route.index = launch, target, card.index
    return route


def _best_guess(call: Call, limits: DeviceLimits) -> Config | None:
    backends = (get_backend(name) for name in BACKEND_NAMES)
    own = (backend for backend in backends if backend.preferred_on(limits) and not backend.space_needs_card())
    return next((each.config for backend in own for each in backend.space(call.problem, limits, 1)), None)
