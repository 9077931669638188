"""Gives the error of the forecast in `tuner estimate`: `python -m benchmarks.forecast_error`. It needs no GPU.

The first table leaves each model out of the fit in turn, and compares the forecast with that model's shipped races.
The second compares whole estimates with the live decode steps in `live_steps.csv`.
"""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tools.fit_forecast import GROUPS, Group, Race, fit, races_of, shares, shipped_races
from tuner.cli.commands.estimate import load_workload, named_tables
from tuner.cli.output import print_grid, say
from tuner.cli.workload_options import WorkloadOptions
from tuning_tables import Entry
from tuning_tables.devices import DEFAULT_DEVICE
from tuning_tables.estimate import estimate
from tuning_tables.estimate.forecast import Forecast, shipped_forecast
from tuning_tables.estimate.report import Step
from tuning_tables.models.presets import find_preset

LIVE_STEPS = Path(__file__).with_name("live_steps.csv")
RANGES = {"1 to 64": (1, 64), "65 to 256": (65, 256), "prefill": (257, np.inf)}
_OTHER_DEVICE = "h200"

_races = cache(shipped_races)


def model_of(name: str) -> str:
    """Return the model of a table or a preset, without its number format."""
    return re.sub(r"_(fp8|bf16|fusion|lora|mx)$", "", name.replace("-", "_"))


@cache
def fit_without(model: str, weight: tuple[int, int] | None = None) -> Forecast:
    """Return the forecast fitted without a model's races, or without only those of one of its weights."""
    return fit([each for each in _races() if model_of(each.table) != model or weight not in (None, each.problem[2:])])


class Errors(NamedTuple):
    """How far a forecast is from some races. The errors are shares, and each weight's bucket counts once."""

    engine_time: float
    """The mean error of the engine's time."""
    saving: float
    """The error of each saving, added up, over the sum of the savings."""
    totals: list[float]
    """For each part that was left out, the sum of its forecast savings over the sum of its measured ones."""


def errors(races: Sequence[Race], forecasts: Sequence[Forecast], device: str) -> Errors:
    """Compare each race with the forecast at the same place in `forecasts`."""
    times = []
    for race, forecast in zip(races, forecasts, strict=True):
        kernel = forecast.fit_for(race.engine, race.problem.op)
        assert kernel, f"no other race is like {race}"
        times.append(kernel.times(race.problem, device))
    (theirs, saved), share = np.array(times).T, shares(races)
    real_theirs, real_saved = np.array([(each.engine_us, each.saved_us) for each in races]).T
    parts = [share * [each is part for each in forecasts] for part in {id(each): each for each in forecasts}.values()]
    return Errors(
        float(np.average(abs(theirs / real_theirs - 1), weights=share)),
        float(abs(saved - real_saved) @ share / (real_saved @ share)),
        [float(saved @ part / (real_saved @ part)) for part in parts if real_saved @ part],
    )


def held_out(group: Group, engine: str, least: int, most: float) -> Errors:
    """Return a group's errors with each model left out in turn, or each weight if only one model has races."""
    own = [each for each in races_of(group, engine, _races()) if least <= each.problem.m <= most]
    by_weight = len({model_of(each.table) for each in own}) == 1
    forecasts = [fit_without(model_of(each.table), each.problem[2:] if by_weight else None) for each in own]
    return errors(own, forecasts, DEFAULT_DEVICE)


def _race_lines() -> Iterator[tuple[object, ...]]:
    def cells(found: Errors) -> tuple[object, ...]:
        spread = f"{min(found.totals):.2f} to {max(found.totals):.2f}"
        return len(found.totals), f"{found.engine_time:.0%}", f"{found.saving:.0%}", spread

    for engine in ("vllm", "sglang"):
        for name, group in GROUPS.items():
            for title, (least, most) in RANGES.items() if races_of(group, engine, _races()) else ():
                yield engine, name, title, *cells(held_out(group, engine, least, most))
    for name, group in GROUPS.items():
        for title, (least, most) in RANGES.items():
            own = [each for each in races_of(group, "vllm", _races(_OTHER_DEVICE)) if least <= each.problem.m <= most]
            if own:
                found = errors(own, [shipped_forecast()] * len(own), _OTHER_DEVICE)
                yield "vllm", f"{name}, on the {_OTHER_DEVICE}", title, *cells(found)


class Comparison(NamedTuple):
    """A live decode step and its estimate. Each ratio is the estimate over the live figure."""

    saved_us: float
    step_ratio: float
    saving_ratio: float
    gain: float
    untuned_saving_ratio: float | None
    """With no tables, and the model's races left out of the fit. None if no other model has such races."""


def live_steps() -> list[dict[str, str]]:
    with LIVE_STEPS.open() as file:
        return list(csv.DictReader(file))


def compare(live: Mapping[str, str], shipped: Sequence[Entry]) -> Comparison:
    """Estimate one line of `live_steps.csv`. Its model is a preset, or a config's path from that file's folder."""
    model = live["model"] if find_preset(live["model"]) else str(LIVE_STEPS.parent / live["model"])
    layers, loras, rank = (int(live[name]) if live[name] else None for name in ("layers", "loras", "lora_rank"))
    options = WorkloadOptions(model=model, engine=live["engine"], loras=loras, lora_rank=rank)
    workload, ms, context = load_workload(options, model, layers), [int(live["batch"])], int(live["context"])
    (tuned,) = estimate(workload, shipped, ms=ms, context=context).steps
    untuned = estimate(workload, [], ms=ms, context=context, forecast=fit_without(model_of(workload.name)))
    is_forecast = all(at.status != "untuned" or at.forecast for each in untuned.layers for at in each.timings)
    stock_us = float(live["stock_us"])
    saved_us = stock_us * (1 - 1 / float(live["gain"]))
    assert tuned.step_us and tuned.gain
    untuned_ratio = _saved_us(untuned.steps[0]) / saved_us if is_forecast else None
    return Comparison(saved_us, tuned.step_us / stock_us, _saved_us(tuned) / saved_us, tuned.gain, untuned_ratio)


def _saved_us(step: Step) -> float:
    """Return how much shorter a whole step is forecast to be. Where the CPU limits it, the GPU saves more."""
    assert step.step_us and step.gain
    return step.step_us * (1 - 1 / step.gain)


def _live_lines() -> Iterator[tuple[object, ...]]:
    shipped = named_tables("shipped")
    for live in live_steps():
        found = compare(live, shipped)
        name = Path(live["model"]).name.removesuffix(".json") + ", LoRA" * bool(live["loras"])
        case = name, f"{live['engine']} {live['release']}", int(live["batch"]), live["use"]
        ratios = found.saving_ratio, found.untuned_saving_ratio, found.step_ratio
        yield *case, round(found.saved_us), *ratios, f"{float(live['gain']):.3f}", f"{found.gain:.3f}"


def main() -> None:
    say("GEMMs that the fit never saw. A total is the forecast saving of one model over its measured saving.")
    print_grid(("engine", "format", "M", "left out", "error of time", "of saving", "totals"), _race_lines())
    say("\nLive decode steps. Saving, as if untuned and step are estimates over live figures.")
    titles = ("live saving, µs", "saving", "as if untuned", "step", "live gain", "forecast gain")
    print_grid(("model", "engine", "batch", "use", *titles), _live_lines())


if __name__ == "__main__":
    main()
