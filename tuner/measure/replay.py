"""Measuring with no GPU, from trials that were recorded on one."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from dispatch.backends import SPACE_SIZE, Candidate, get_backend
from tuning_tables import Config, InputError, OriginKind, Problem, TorchConfig
from tuning_tables.configs import config_from_json

from .measurer import MeasureError, Measurer, Outcome, Status
from .trials import by_problem, read_trials, recorded_environment

RECORDINGS = Path(__file__).with_name("recordings")


@cache
def _config(stored: str) -> Config:
    return config_from_json(json.loads(stored))


def recorded_devices() -> list[str]:
    return sorted(path.stem for path in RECORDINGS.glob("*.parquet"))


class ReplayMeasurer(Measurer):
    """A measurer that answers with each config's longest recorded race, and knows no other config."""

    def __init__(self, trials: pd.DataFrame) -> None:
        if trials.empty:
            raise InputError("the recording holds no trials")
        self.environment = replace(recorded_environment(trials), kind=OriginKind.REPLAYED)
        trials = trials.sort_values("rounds", kind="stable")
        self._columns = [trials[name].tolist() for name in Outcome._fields]
        self._places = by_problem(trials)
        self._outcomes: dict[Problem, dict[Config, Outcome]] = {}

    @classmethod
    def shipped(cls, device: str) -> "ReplayMeasurer":
        if device not in recorded_devices():
            known = ", ".join(recorded_devices())
            raise InputError(f"there is no NVIDIA GPU here, and no recorded trials for {device}, only for {known}")
        return cls(read_trials([RECORDINGS / f"{device}.parquet"]))

    def knows(self, problem: Problem, config: Config | None = None) -> bool:
        return problem in self._places and (config is None or config in self.recorded(problem))

    def space(self, problem: Problem, backend: str, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        configs = (config for config in self.recorded(problem) if config.backend == backend)
        assessed = get_backend(backend).assess(list(configs), problem, self.environment.limits)
        return sorted(assessed, key=lambda candidate: candidate.estimate_us)[:size]

    def race(self, problem: Problem, configs: Sequence[Config], rounds: int) -> list[Outcome]:
        if unknown := [config for config in configs if not self.knows(problem, config)]:
            raise MeasureError(f"{problem}: {unknown[0].summary()} was not recorded")
        return [self.recorded(problem)[config] for config in configs]

    def recorded(self, problem: Problem) -> dict[Config, Outcome]:
        if problem not in self._outcomes:
            outcomes = (_outcome(*(column[at] for column in self._columns)) for at in self._places.get(problem, ()))
            found = {outcome.config: outcome for outcome in outcomes}
            if timed := [outcome for outcome in found.values() if outcome.baseline_us]:  # torch ran in every race
                found.setdefault(TorchConfig(), timed[-1].for_torch())
            self._outcomes[problem] = found
        return self._outcomes[problem]


def _outcome(config: str, status: str, *cells: Any) -> Outcome:
    *numbers, rounds, message, rivals = cells
    time_us, baseline_us, noise, error = (None if math.isnan(each) else float(each) for each in numbers)
    facts = (noise or 0.0, error, int(rounds), message, json.loads(rivals))
    return Outcome(_config(config), Status(status), time_us, baseline_us, *facts)
