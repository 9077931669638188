"""Comparing the time of single steps in an engine without the plugin and with it."""

import random
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ..measure.pairing import paired
from .agreement import Check
from .base import (
    PREFILLS,
    ROUNDS,
    STOCK,
    TUNED,
    EngineError,
    Load,
    Prompts,
    Setup,
    require_plugin,
    starting_order,
    summarise_workers,
)
from .gpu_locks import gpu_turn
from .process import EngineProcess

_PROFILED_ROUNDS = 3


def compare_steps(module: str, setup: Setup, check: Check, logs: Path, tell: Callable[[str], object]) -> dict[str, Any]:
    """Return the report. Raise if the engines do not start; after that, a failure keeps what was measured."""
    results: list[dict[str, Any]] = []
    failures: list[str] = []
    with gpu_turn() as wait_until_alone, ExitStack() as stack:
        tell("Starting the engine without the plugin, and with it.")
        started: dict[str, EngineProcess] = {}
        for group in starting_order((STOCK, TUNED)):
            for side in group:
                engine = EngineProcess(module, setup, plugin=side == TUNED, log=logs / f"{side}.log")
                started[side] = stack.enter_context(closing(engine))
            for side in group:
                started[side].wait_until_started()
        engines = [started[STOCK], started[TUNED]]
        require_plugin(workers := engines[1].on_workers("report"), logs / f"{TUNED}.log")
        loads = [*map(Load, setup.batches), *([Load(prefill=setup.prefill)] if setup.prefill else [])]
        prompts = {load: load.prompts(setup.vocabulary) for load in loads}
        try:
            for load in prompts:
                for engine in engines:
                    engine.call("warm_up", prompts[load])
            tell("Timing, as soon as no other bench is starting or timing.")
            wait_until_alone()
            for load in prompts:
                results.append(
                    {"load": str(load), "tokens": load.prefill or load.batch, **_race(engines, load, prompts[load])}
                )
            if setup.prefill:  # last, since a profiler that has run may slow later launches
                results[-1] |= _race_busy(engines, prompts[Load(prefill=setup.prefill)])
            workers = engines[1].on_workers("report")
            tell("Scoring tokens for the agreement check.")
            for side, engine in zip((STOCK, TUNED), engines, strict=True):
                check.score(side, engine, setup.longest)
        except EngineError as error:
            failures.append(str(error))
    return {"mode": "steps", "loads": results, **check.report(), **summarise_workers(workers), "failures": failures}


def _race(engines: Sequence[EngineProcess], load: Load, prompts: Prompts) -> dict[str, float]:
    def prefill(engine: EngineProcess) -> float:
        return float(statistics.median(engine.call("time_prefill", prompts) for _ in range(PREFILLS)))

    if load.prefill:
        return _compared(*_in_rounds(engines, ROUNDS, prefill))
    for engine in engines:
        engine.call("begin_decode", prompts)
    times = _in_rounds(engines, ROUNDS, lambda engine: engine.call("time_decode"))
    for engine in engines:
        engine.call("end_decode")
    return _compared(*times)


def _race_busy(engines: Sequence[EngineProcess], prompts: Prompts) -> dict[str, Any]:
    """Return the comparison of the GPU's busy time in a prefill, or nothing if it cannot be profiled."""

    def busy(engine: EngineProcess) -> float:
        engine.on_workers("start_profile")
        for _ in range(PREFILLS):
            engine.call("time_prefill", prompts)
        return float(engine.on_workers("end_profile")[0]) / PREFILLS

    times = _in_rounds(engines, _PROFILED_ROUNDS, busy)
    return {"busy": _compared(*times)} if all(map(all, times)) else {}


def _in_rounds(
    engines: Sequence[EngineProcess], rounds: int, measure: Callable[[EngineProcess], float]
) -> list[list[float]]:
    """Return each engine's seconds in each round. The engines run in a new random order each round."""
    times: list[list[float]] = [[] for _ in engines]
    for _ in range(rounds):
        for engine, own in random.sample(list(zip(engines, times, strict=True)), len(engines)):
            own.append(measure(engine))
    return times


def _compared(theirs: Sequence[float], ours: Sequence[float]) -> dict[str, float]:
    without_ms, with_ms = (1e3 * statistics.median(own) for own in (theirs, ours))
    speedup, noise = paired(ours, theirs)
    return {"without_ms": without_ms, "with_ms": with_ms, "speedup": speedup, "noise": noise}
