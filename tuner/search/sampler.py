"""Optuna samplers that draw from a pool of legal configs, and never repeat one.

Legal configs are a thin, ragged subset of the grid of their fields, so samplers that draw each field apart spend
most trials on illegal or hopeless ones.
"""

import random
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.study import Study
from optuna.trial import FrozenTrial

from dispatch.backends import Candidate
from tuning_tables import Config

from .surrogate import Observation, Posterior, features_of

_AXIS = IntDistribution(0, 1 << 31)
_EXPLORATION = 1.5
_FIRST_OF_EACH_BACKEND = 2


class PoolSampler(BaseSampler):
    """A sampler that draws from the pool at random. A trial's parameters are its candidate's axes."""

    def __init__(self, pool: Sequence[Candidate], seed: int = 0) -> None:
        self.pool = {candidate.config: candidate for candidate in pool}
        self.untried = dict(self.pool)
        self.drawn: dict[int, Candidate] = {}
        """The candidate of each trial, by the trial's number."""
        self._planned: deque[Candidate] = deque()
        self._random = random.Random(seed)

    def plan(self, count: int) -> list[Candidate]:
        """Choose what the next trials will draw: `count` candidates, or all that are left."""
        chosen = self._choose(min(count, len(self.untried)))
        for candidate in chosen:
            del self.untried[candidate.config]
        self._planned += chosen
        return chosen

    def observe(self, config: Config, time_us: float | None) -> None:
        """Record a config's time, or None if it failed."""
        self.untried.pop(config, None)

    def _choose(self, count: int) -> list[Candidate]:
        return self._random.sample(list(self.untried.values()), count)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        if trial.number not in self.drawn:
            self.drawn[trial.number] = self._planned.popleft()
        return distributions(self.drawn[trial.number])

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {name: int(self.drawn[trial.number].axes[name]) for name in search_space}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise KeyError(f"{param_name} is not an axis of trial {trial.number}'s candidate")


def distributions(candidate: Candidate) -> dict[str, BaseDistribution]:
    """Return Optuna's distribution for each axis of a candidate. An axis at 0 is unused, and is left out."""
    return {name: _AXIS for name, value in candidate.axes.items() if value}


class ModelSampler(PoolSampler):
    """A sampler that tries the seeds and the best estimates, then what a model of the results so far favours."""

    def __init__(
        self, pool: Sequence[Candidate], seeds: Iterable[Config] = (), related: Sequence[Observation] = ()
    ) -> None:
        super().__init__(pool)
        self._seeds = [self.pool[config] for config in seeds if config in self.pool]
        self._pools: dict[str, list[Candidate]] = defaultdict(list)
        for candidate in self.pool.values():
            self._pools[candidate.config.backend].append(candidate)
        self._features = {backend: features_of(pool) for backend, pool in self._pools.items()}
        self._seen: dict[str, list[Observation]] = defaultdict(list)
        for observation in related:
            self._seen[observation.candidate.config.backend].append(observation)
        self._measured: set[str] = set()

    def observe(self, config: Config, time_us: float | None) -> None:
        super().observe(config, time_us)
        if time_us and config in self.pool:
            self._seen[config.backend].append(Observation(self.pool[config], time_us))
            self._measured.add(config.backend)

    def _choose(self, count: int) -> list[Candidate]:
        chosen = {seed.config: seed for seed in self._seeds if seed.config in self.untried}
        # Estimates from different backends do not compare, so each is measured before any is preferred.
        unmeasured = (
            self._most_promising([backend], _FIRST_OF_EACH_BACKEND, chosen)
            for backend in self._pools
            if backend not in self._measured
        )
        chosen |= {each.config: each for rank in zip_longest(*unmeasured) for each in rank if each}
        backends = self._measured or [max(self._pools, key=lambda backend: len(self._pools[backend]))]
        chosen |= {each.config: each for each in self._most_promising(sorted(backends), count - len(chosen), chosen)}
        return list(chosen.values())[:count]

    def _most_promising(
        self, backends: Iterable[str], count: int, taken: Mapping[Config, Candidate]
    ) -> list[Candidate]:
        """Return up to `count` untried candidates of these backends with the lowest confidence bound on their time."""
        if count <= 0:
            return []
        posteriors, open_places = {}, {}
        for backend in backends:
            pool = self._pools[backend]
            seen = self._seen[backend] or [Observation(pool[0], pool[0].estimate_us, source=-1)]
            posterior = posteriors[backend] = Posterior(pool, self._features[backend], seen)
            open_places[backend] = np.array([each.config in self.untried for each in pool])
            for at, each in enumerate(pool):
                if each.config in taken:
                    posterior.assume_measured(at)
                    open_places[backend][at] = False
            if backend not in self._measured:  # or the unknown offset would drown the differences
                posterior.assume_measured(int(np.argmin(posterior.mean)))
        chosen = []
        for _ in range(min(count, sum(int(places.sum()) for places in open_places.values()))):
            bounds = {
                backend: np.where(open_places[backend], posterior.mean - _EXPLORATION * posterior.deviation, np.inf)
                for backend, posterior in posteriors.items()
            }
            backend = min(bounds, key=lambda name: bounds[name].min())
            at = int(np.argmin(bounds[backend]))
            posteriors[backend].assume_measured(at)
            open_places[backend][at] = False
            chosen.append(self._pools[backend][at])
        return chosen
