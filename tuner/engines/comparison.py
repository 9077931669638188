"""The same loads on one engine without the plugin and one with it."""

import fcntl
import random
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tuning_tables.files import cache_dir

from ..measure.pairing import paired
from .base import PREFILLS, ROUNDS, Load, Prompts, Sampled, Setup
from .process import EngineProcess

_CHECKED_TOKENS = 8
_PROFILED_ROUNDS = 3
_FLAT_NATS = 1.0


def loads_of(setup: Setup) -> list[Load]:
    return [*map(Load, setup.batches), *([Load(prefill=setup.prefill)] if setup.prefill else [])]


def compare(module: str, setup: Setup, logs: Path, on_started: Callable[[], object] = lambda: None) -> dict[str, Any]:
    """Comparisons of several models may run at once: they start together, and each is timed alone."""
    for folder in (logs, cache_dir()):
        folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        turn = stack.enter_context((cache_dir() / ".engines.lock").open("a"))
        fcntl.flock(turn, fcntl.LOCK_SH)
        engines = [
            stack.enter_context(closing(EngineProcess(module, setup, plugin=plugin, log=logs / f"{name}.log")))
            for name, plugin in (("without", False), ("with", True))
        ]
        version, _ = (engine.wait_until_started() for engine in engines)
        prompts = {load: load.prompts(setup.vocabulary) for load in loads_of(setup)}
        # This also runs each load once, so that whatever an engine compiles late is not timed.
        outputs = {
            load: agreement(*(engine.call("generate", prompts[load], _CHECKED_TOKENS) for engine in engines))
            for load in prompts
        }
        on_started()
        fcntl.flock(turn, fcntl.LOCK_EX)
        results = [{"load": str(load), **_race(engines, load, prompts[load]), **outputs[load]} for load in prompts]
        if setup.prefill:  # last, since a profiler that has run may slow later launches
            results[-1] |= _race_busy(engines, prompts[Load(prefill=setup.prefill)])
        workers = engines[1].call("reports")
        if workers[0].get("expert_layers_hit"):
            _compare_experts(engines, [load.prefill or load.batch for load in prompts], results)
    hits, misses = (sum(worker[name] for worker in workers) for name in ("hits", "misses"))
    return {
        "version": version,
        "weights": "checkpoint" if setup.has_weights else "random",
        "loads": results,
        "outputs_agree": all(each["agree"] for each in results),
        "hit_share": hits / (hits + misses) if hits else 0.0,
        "workers": workers,
    }


def _compare_experts(engines: Sequence[EngineProcess], ms: list[int], results: list[dict[str, Any]]) -> None:
    from .experts import MOST_ERROR, error

    for result, theirs, ours in zip(results, *(engine.call("expert_outputs", ms) for engine in engines), strict=True):
        result["experts_error"] = error(theirs, ours)
        result["agree"] &= result["experts_error"] <= MOST_ERROR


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
    """The card's busy time in a prefill, where it can be profiled."""

    def busy(engine: EngineProcess) -> float:
        engine.call("start_profile")
        for _ in range(PREFILLS):
            engine.call("time_prefill", prompts)
        return float(engine.call("end_profile")) / PREFILLS

    times = _in_rounds(engines, _PROFILED_ROUNDS, busy)
    return {"busy": _compared(*times)} if all(map(all, times)) else {}


def _in_rounds(
    engines: Sequence[EngineProcess], rounds: int, measure: Callable[[EngineProcess], float]
) -> list[list[float]]:
    """Each engine's seconds. The order is drawn afresh for each round."""
    times: list[list[float]] = [[] for _ in engines]
    for _ in range(rounds):
        for engine, own in random.sample(list(zip(engines, times, strict=True)), len(engines)):
            own.append(measure(engine))
    return times


def _compared(theirs: Sequence[float], ours: Sequence[float]) -> dict[str, float]:
    without_ms, with_ms = (1e3 * statistics.median(own) for own in (theirs, ours))
    speedup, noise = paired(ours, theirs)
    return {"without_ms": without_ms, "with_ms": with_ms, "speedup": speedup, "noise": noise}


def agreement(theirs: Sequence[Sequence[Sampled]], ours: Sequence[Sequence[Sampled]]) -> dict[str, Any]:
    """Each request's tokens are compared up to the first that differs, since all after it follow from other input.

    Rounding can swap two tokens that are nearly as likely. So they agree there if each is plausible to the other.
    On average, at least half of the likeliest tokens must be the same too.
    """
    same, shared, compared, agree = 0, 0.0, 0, True
    for request in zip(theirs, ours, strict=True):
        for one, other in zip(*request, strict=True):
            compared += 1
            shared += len(one.top.keys() & other.top.keys()) / len(one.top)
            agree &= all(value < 0.001 for value in (*one.top.values(), *other.top.values()))  # which NaN is not
            if one.token != other.token:
                agree &= _is_plausible(one, other) and _is_plausible(other, one)
                break
            same += 1
    return {"agree": agree and shared / compared >= 0.5, "same_tokens": same / compared}


def _is_plausible(one: Sampled, other: Sampled) -> bool:
    """With random weights the likeliest tokens can all be so close that rounding moves the first off the list."""
    is_flat = one.top[one.token] - min(one.top.values()) < _FLAT_NATS
    return one.token in other.top or (is_flat and 2 * len(one.top.keys() & other.top.keys()) > len(one.top))
