"""Comparing an engine's server without the plugin and with it, under the same traffic."""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tuning_tables.files import write_atomically

from ..measure.pairing import paired
from . import agreement
from .base import (
    SIDES,
    START_SECONDS,
    STOCK,
    TUNED,
    EngineError,
    Setup,
    require_plugin,
    starting_order,
    summarise_workers,
)
from .clients import figures, run_round
from .gpu_locks import gpu_turn
from .server import Server
from .traffic import Request, Traffic, random_tokens

MEASURES = {"tokens_per_s": "tokens/s", "ttft_ms": "TTFT, ms", "tpot_ms": "ms per output token"}
_WARM_UP_WORK = 0.3
_WARM_UP_PROMPTS = 24


class Experiment(NamedTuple):
    """The loads, rounds and sides of one serving comparison."""

    loads: tuple[Traffic, ...]
    rounds: int
    work: float
    """The size of a round, as a multiple of the usual one."""
    sides: tuple[str, ...] = (STOCK, TUNED)
    together: bool = False
    """Whether all servers share the GPU and take turns in each round."""

    @property
    def kv_tokens(self) -> int:
        return max(load.kv_tokens for load in self.loads)


class ServingComparison:
    """One run of an experiment. A failure is noted, and everything else is still measured."""

    def __init__(
        self,
        kind: type[Server],
        setup: Setup,
        experiment: Experiment,
        check: agreement.Check,
        logs: Path,
        tell: Callable[[str], object],
    ) -> None:
        self._kind, self._setup, self._experiment, self._check = kind, setup, experiment, check
        self._logs, self._tell = logs, tell
        self._rounds: dict[Traffic, dict[str, list[dict[str, Any]]]] = {load: {} for load in experiment.loads}
        self._servers: dict[str, dict[str, Any]] = {}
        self._workers: list[dict[str, Any]] = []
        self._failures: list[str] = []

    def run(self) -> dict[str, Any]:
        """Return the report. Raise if nothing could be measured."""
        sides, together = self._experiment.sides, self._experiment.together
        # The plugin's side goes first, since it is the likeliest not to start.
        groups = [sides] if together else [(side,) for side in sorted(sides, key=lambda side: side != TUNED)]
        with gpu_turn(all_memory=not together) as wait_until_alone:
            self._measure(groups[0], wait_until_alone)
            for group in groups[1:]:
                with self._noting_failure("start"):
                    self._measure(group, wait_until_alone)
        return self.report()

    def report(self) -> dict[str, Any]:
        return {
            "mode": "serving",
            "together": self._experiment.together,
            "servers": self._servers,
            "loads": [_summarise(load, rounds) for load, rounds in self._rounds.items()],
            **self._check.report(),
            **summarise_workers(self._workers),
            "failures": self._failures,
        }

    def _measure(self, sides: Sequence[str], wait_until_alone: Callable[[], None]) -> None:
        kv_tokens = self._experiment.kv_tokens if self._experiment.together else None
        with ExitStack() as stack:
            servers = []
            for server in self._start(sides, kv_tokens, stack):
                servers.append(server)
                self._tell(f"The server {SIDES[server.side].title} has started. Warming it up.")
                self._prepare(server)
                with self._noting_failure("warm-up"):
                    self._warm_up(server)
            servers.sort(key=lambda server: sides.index(server.side))
            self._tell("Timing, as soon as no other bench is starting or timing.")
            wait_until_alone()
            for load in self._experiment.loads:
                with self._noting_failure(f"load {load}"):
                    self._time(servers, load)
            for server in servers:
                with self._noting_failure("the workers' report"):
                    self._servers[server.side] = server.describe()
                    if server.side == TUNED:
                        self._workers = server.on_workers("report")
            self._tell("Scoring tokens for the agreement check.")
            for server in servers:
                with self._noting_failure("agreement check"):
                    self._check.score(server.side, server, server.context_length())

    def _start(self, sides: Sequence[str], kv_tokens: int | None, stack: ExitStack) -> Iterator[Server]:
        """Start a server for each side, and yield each once all have been started and it is ready."""
        servers: list[Server] = []
        for group in starting_order(sides):
            list(_as_they_start(servers))
            self._tell(f"Starting the server {', and '.join(SIDES[side].title for side in group)}.")
            for side in group:
                servers.append(stack.enter_context(closing(self._kind(self._setup, side, self._logs, kv_tokens))))
        yield from _as_they_start(servers)

    def _prepare(self, server: Server) -> None:
        if server.side == TUNED:
            require_plugin(server.on_workers("report"), server.log)
        if not self._setup.has_weights:
            server.on_workers("fill_randomly")
        if self._setup.adapters:
            server.load_adapters()

    def _warm_up(self, server: Server) -> None:
        """Run lone prompts of many lengths and a little of each load, so that kernels are compiled before timing."""
        chance, longest = random.Random("warm-up"), max(load.prompts.high for load in self._experiment.loads)
        lengths = range(longest, 0, -max(64, longest // _WARM_UP_PROMPTS))
        run_round(server, [[Request(random_tokens(n, self._setup.vocabulary, chance), 1) for n in lengths]])
        for load in self._experiment.loads:
            run_round(server, load.plan(_WARM_UP_WORK, self._setup.vocabulary, "warm-up"))

    def _time(self, servers: Sequence[Server], load: Traffic) -> None:
        for number in range(1, self._experiment.rounds + 1):
            plan = load.plan(self._experiment.work, self._setup.vocabulary, f"round {number}")
            for server in random.sample(servers, len(servers)):
                found = figures(run_round(server, plan))
                self._rounds[load].setdefault(server.side, []).append(found)
                told = "; ".join(f"{title} {found[name]:.2f}" for name, title in MEASURES.items() if found[name])
                self._tell(f"{load}, round {number}, {SIDES[server.side].title}: {told}")

    @contextmanager
    def _noting_failure(self, part: str) -> Iterator[None]:
        """Run one part of the experiment, and then save the report so far, in case the command is killed."""
        try:
            yield
        except EngineError as error:
            self._failures.append(f"{part}: {error}")
            self._tell(self._failures[-1])
        write_atomically(self._logs / "so-far.json", json.dumps(self.report(), indent=2).encode(), durable=False)


def _as_they_start(servers: Sequence[Server]) -> Iterator[Server]:
    waiting, deadline = list(servers), time.monotonic() + START_SECONDS
    while waiting:
        if time.monotonic() > deadline:
            raise waiting[0].failure(f"it did not start in {START_SECONDS} s")
        time.sleep(0.2)
        for server in [each for each in waiting if each.is_ready()]:
            waiting.remove(server)
            yield server


def _summarise(load: Traffic, rounds: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """Return each side's median figures, and its gain over the stock engine in paired rounds. Above 1 is better."""
    sides: dict[str, dict[str, Any]] = {}
    for side in filter(rounds.__contains__, SIDES):
        sides[side] = {"gains": {}, "rounds": rounds[side]}
        for name in MEASURES:
            own = [each[name] for each in rounds[side] if each[name]]
            sides[side][name] = statistics.median(own) if own else None
            both = zip(rounds[side], rounds.get(STOCK, []), strict=False)
            pairs = [(ours[name], theirs[name]) for ours, theirs in both if ours[name] and theirs[name]]
            if side != STOCK and pairs:
                ours, theirs = zip(*pairs, strict=True)
                ratio, noise = paired(theirs, ours) if name == "tokens_per_s" else paired(ours, theirs)
                sides[side]["gains"][name] = {"ratio": ratio, "noise": noise if len(pairs) > 2 else None}
    lengths = {"prompt_tokens": str(load.prompts), "reply_tokens": str(load.replies)}
    return {"load": str(load), "clients": load.clients, **lengths, "sides": sides}
