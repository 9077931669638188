"""Turning the times of a race's rounds into a config's outcome."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tuning_tables import Config

from .measurer import Outcome, Status
from .pairing import paired


class WalkTimes(NamedTuple):
    """Each contender's µs in each round of one walk. `configs` includes torch's."""

    torch: Sequence[float]
    configs: Mapping[Config, Sequence[float]]
    rivals: Mapping[str, Sequence[float]]
    control: float
    """The relative difference between two timings of the same graph."""

    def time_us(self, own: Sequence[float]) -> float:
        """Return a contender's time, corrected for drift by pairing its rounds with torch's."""
        return statistics.median(self.torch) / paired(own, self.torch).speedup


def score(config: Config, walks: Sequence[WalkTimes], error: float, rounds: int) -> Outcome:
    """Return a config's outcome. Its time is the mean over the walks.

    Each rival's time is scaled to keep its ratio on the config's worst walk, so the config beats a rival only if it won
    every walk. Torch's time is scaled likewise if torch won any walk.
    """
    own = [walk.time_us(walk.configs[config]) for walk in walks]
    time_us = statistics.fmean(own)

    def at_worst(theirs: Sequence[float]) -> float:
        return min(their * (time_us / our) for their, our in zip(theirs, own, strict=True))

    torch = [statistics.median(walk.torch) for walk in walks]
    baseline_us = statistics.fmean(torch) if at_worst(torch) > time_us else at_worst(torch)
    rivals_us = {name: at_worst([walk.time_us(walk.rivals[name]) for walk in walks]) for name in walks[0].rivals}
    noise = max(max(paired(walk.configs[config], walk.torch).noise, walk.control) for walk in walks)
    return Outcome(config, Status.OK, time_us, baseline_us, noise, error, rounds, "", rivals_us or None)
