"""From the times of each round of each walk, to a config's outcome."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tuning_tables import Config

from .measurer import Outcome, Status
from .pairing import paired


class WalkTimes(NamedTuple):
    """Each contender's µs, round by round. Torch's are among those of the configs."""

    torch: Sequence[float]
    configs: Mapping[Config, Sequence[float]]
    rivals: Mapping[str, Sequence[float]]
    control: float
    """The share by which a contender differed from itself."""

    def time_us(self, own: Sequence[float]) -> float:
        return statistics.median(self.torch) / paired(own, self.torch).speedup


def score(config: Config, walks: Sequence[WalkTimes], error: float, rounds: int) -> Outcome:
    """Its time is the mean of the walks'. Each rival's is as it stood to that on the walk that suits the config least.

    So a config is faster than a rival only if it won every walk. The same holds of torch, wherever torch won one.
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
