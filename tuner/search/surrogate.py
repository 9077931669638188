"""The search's model: a Gaussian process over the error of a backend's time estimates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dispatch.backends import Candidate

Numbers = NDArray[np.float64]

# Standard deviations of log(time): what one axis explains alone, what axes explain together, a single config's
# own noise, and the offset between one problem and another.
_ALONE, _TOGETHER, _NOISE, _OFFSET = 0.008, 0.03, 0.008, 0.3
_LENGTH_SCALE = 1.6
_TRANSFER = 0.7
"""The correlation between the estimates' errors on this problem and on a related one."""
_WORST = 0.15
"""A config that is further than this behind its estimate says little about its neighbours."""


class Observation(NamedTuple):
    """A candidate's measured time."""

    candidate: Candidate
    time_us: float
    source: int = 0
    """0 for the problem at hand. Each related problem has a number of its own."""


class Posterior:
    """The predicted log time of each candidate in one backend's pool, as a mean and a standard deviation."""

    def __init__(self, pool: Sequence[Candidate], features: Numbers, seen: Sequence[Observation]) -> None:
        self._features = features
        sources = np.array([each.source for each in seen])
        errors = np.log([each.time_us / each.candidate.estimate_us for each in seen])
        typical = {source: float(np.median(errors[sources == source])) for source in set(sources.tolist())}
        errors = np.minimum(errors - [typical[source] for source in sources], _WORST)
        places = features_of([each.candidate for each in seen])
        same = sources[:, None] == sources[None, :]
        among = _covariance(places, places) * np.where(same, 1, _TRANSFER) + same * _OFFSET**2
        own = sources == 0
        across = _covariance(places, features) * np.where(own, 1, _TRANSFER)[:, None] + own[:, None] * _OFFSET**2
        root = np.linalg.cholesky(among + _NOISE**2 * np.eye(len(seen)))
        self._explained = np.linalg.solve(root, across)
        estimates = np.log([candidate.estimate_us for candidate in pool])
        self.mean: Numbers = estimates + typical.get(0, 0.0) + self._explained.T @ np.linalg.solve(root, errors)
        self._prior = features.shape[1] * _ALONE**2 + _TOGETHER**2 + _OFFSET**2

    @property
    def deviation(self) -> Numbers:
        return np.asarray(np.sqrt(np.maximum(self._prior - (self._explained**2).sum(0), 1e-10)))

    def assume_measured(self, at: int) -> None:
        """Lower the deviation near candidate `at` as if it were measured, so that one batch spreads over the space."""
        shared = _covariance(self._features[at : at + 1], self._features)[0] + _OFFSET**2
        shared -= self._explained[:, at] @ self._explained
        self._explained = np.vstack([self._explained, shared / np.sqrt(max(shared[at], 0) + _NOISE**2)])


def features_of(candidates: Sequence[Candidate]) -> Numbers:
    return np.log2(1 + np.array([list(candidate.axes.values()) for candidate in candidates], dtype=np.float64))


def _covariance(left: Numbers, right: Numbers) -> Numbers:
    alone, distance = np.zeros((2, len(left), len(right)))
    for ours, theirs in zip(left.T, right.T, strict=True):
        apart = np.abs(ours[:, None] - theirs[None, :])
        alone += np.exp(-2 * apart)
        distance += apart
    return np.asarray(_ALONE**2 * alone + _TOGETHER**2 * np.exp(-distance / _LENGTH_SCALE))
