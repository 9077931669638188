"""Tuning one M of one weight: a search, and then a race of its finalists against torch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dispatch.backends import SPACE_SIZE, Call, get_backend
from tuning_tables import Config, DeviceLimits, Problem, TorchConfig
from tuning_tables.buckets import DECODE_UP_TO

from ..measure import FINAL_ROUNDS, Measurer, Outcome, Status
from ..measure.cases import tuning_of
from ..measure.measurer import MeasureError
from .sampler import ModelSampler
from .scope import Scope
from .studies import Studies
from .surrogate import Observation
from .trial_run import SCREEN_ROUNDS, run_trials

_FINALISTS = 4
_HURRIED_TRIALS = 6
"""The trials of a large GEMM in a sweep that is short of time. On average the best of them is within 1% of the best."""
_FINALIST_REACH = 0.95
_REAL_GAIN = 1.012
_SEEDS_FROM_EACH = 3
_KNOWN_KERNEL_ALLOWANCE = 1.006
"""A kernel that the table already has wins if it is this close, since each new one is compile time for the user."""


class SearchResult(NamedTuple):
    """The winner for one problem, and the finalists that it was chosen from."""

    problem: Problem
    winner: Outcome
    finalists: tuple[Outcome, ...]
    """The finalists other than torch, fastest first."""


@dataclass
class History:
    """The observations and compiled kernels that earlier searches pass on to later ones."""

    observations: dict[Problem, list[Observation]] = field(default_factory=dict)
    kernels: set[Hashable] = field(default_factory=set)

    def related(self, problem: Problem) -> list[list[Observation]]:
        """Return the observations of the two nearest problems of this family, N and K, each list fastest first."""
        kin = self._kin(problem)
        kin.sort(key=lambda other: (max(other.m, problem.m) / min(other.m, problem.m), other.op != problem.op))
        return [self.observations[other] for other in kin[:2]]

    def has_sibling(self, problem: Problem) -> bool:
        """Return whether this M, N and K were already searched in another op of the family."""
        return any(other.m == problem.m for other in self._kin(problem))

    def _kin(self, problem: Problem) -> list[Problem]:
        others = (other for other in self.observations if other != problem and other.op.family is problem.op.family)
        return [other for other in others if other._replace(op=problem.op, m=problem.m) == problem]


@dataclass
class WeightSearch:
    """The searches of one weight in one op."""

    measurer: Measurer
    studies: Studies
    scope: Scope
    history: History
    may_go_on: Callable[[], bool] = lambda: True

    def tune(self, problem: Problem, trials: int, seeds: Sequence[Config] = ()) -> SearchResult:
        """Search for a problem's best config, starting from `seeds`, and return the choice."""

        def can_afford_all() -> bool:
            return problem.m <= DECODE_UP_TO or self.may_go_on()

        screened = self._search(problem, trials if can_afford_all() else min(trials, _HURRIED_TRIALS), seeds)
        return self._final(problem, screened, _FINALISTS if can_afford_all() else 1)

    def choose_among(self, problem: Problem, configs: Sequence[Config]) -> SearchResult:
        """Screen just these configs, and race the best of them against torch."""
        return self._final(problem, self.race(problem, configs, SCREEN_ROUNDS) if configs else (), _FINALISTS // 2)

    def improve_on(self, problem: Problem, trials: int, incumbent: Config) -> SearchResult | None:
        """Return the choice at this M, or None unless it beats `incumbent` by enough to be worth a new row."""
        screened = self._search(problem, trials, [incumbent])
        if not screened or max(each.speedup for each in screened) < _REAL_GAIN * _speedup(screened, incumbent):
            return None
        choice = self._final(problem, screened, _FINALISTS // 2, incumbent)
        return choice if choice.winner.speedup > _REAL_GAIN * _speedup(choice.finalists, incumbent) else None

    def race(self, problem: Problem, configs: Sequence[Config], rounds: int = FINAL_ROUNDS) -> list[Outcome]:
        outcomes = self.measurer.race(problem, configs, rounds)
        self.studies.note_race(problem.m, outcomes)
        return outcomes

    def _final(
        self, problem: Problem, screened: Sequence[Outcome], count: int, incumbent: Config | None = None
    ) -> SearchResult:
        ranked = sorted((each for each in screened if each.status is Status.OK), key=lambda each: -each.speedup)
        close = [each.config for each in ranked if each.speedup >= _FINALIST_REACH * ranked[0].speedup]
        known = [config for config in close if self._kernel(config, problem) in self.history.kernels]
        racing = [*close[:count], *known[:1], *(each.config for each in ranked if each.config == incumbent)]
        *others, torch = self.race(problem, [*dict.fromkeys(racing), TorchConfig()])
        finalists = tuple(sorted((each for each in others if each.status is Status.OK), key=lambda each: -each.speedup))
        if winner := self._winner(problem, finalists, torch):
            return SearchResult(problem, winner, finalists)
        cause = next((f"; for one, {each.message}" for each in (*others, *screened) if each.message), "")
        raise MeasureError(f"{problem}: no config within the sweep's limits passed its check{cause}")

    def adopt(self, choice: SearchResult) -> None:
        """Record that the table will use the winner's kernel, which later choices then prefer."""
        self.history.kernels.add(self._kernel(choice.winner.config, choice.problem))

    def _search(self, problem: Problem, trials: int, seeds: Sequence[Config]) -> list[Outcome]:
        related = self.history.related(problem)
        near = [each.candidate.config for observations in related for each in observations[:_SEEDS_FROM_EACH]]
        pool = self.scope.pool(self.measurer, problem, [*seeds, *near], SPACE_SIZE * (1 + trials // 100))
        if not pool:
            return []
        # A neighbour's winner that cannot suit this M would only waste a trial.
        estimates = {each.config: each.estimate_us for each in pool}
        best = {each.config.backend: each.estimate_us for each in sorted(pool, key=lambda each: -each.estimate_us)}
        near = [config for config in near if estimates.get(config, 1e30) < 1.1 * best.get(config.backend, 0)]
        earlier = [each._replace(source=at) for at, observations in enumerate(related, 1) for each in observations]
        sampler = ModelSampler(pool, [*seeds, *near], earlier)

        def after_batch() -> bool:
            self.studies.save()
            return self.may_go_on()

        outcomes = run_trials(self.studies.of(problem.m, sampler), self.measurer, problem, trials, after_batch)
        timed = [each for each in outcomes if each.speedup and each.config in sampler.pool]
        self.history.observations[problem] = [
            Observation(sampler.pool[each.config], 1 / each.speedup)
            for each in sorted(timed, key=lambda each: -each.speedup)[:40]
        ]
        return outcomes

    def _winner(self, problem: Problem, finalists: Sequence[Outcome], torch: Outcome) -> Outcome | None:
        tuning = tuning_of(problem.op)
        handicap = tuning.torch_handicap(problem, torch.time_us)
        allowed = [
            each for each in finalists if not self.scope.allows_torch or each.speedup * handicap > 1 + each.noise
        ]
        if not allowed:
            return torch if self.scope.allows_torch and torch.status is Status.OK else None

        def merit(outcome: Outcome) -> float:
            known = self._kernel(outcome.config, problem) in self.history.kernels
            return outcome.speedup * (_KNOWN_KERNEL_ALLOWANCE if known else 1)

        if tuning.prefers_beating_rivals:
            allowed = [each for each in allowed if _rivals_beaten(each) == max(map(_rivals_beaten, allowed))]
        return max(allowed, key=merit)

    def _kernel(self, config: Config, problem: Problem) -> Hashable:
        return kernel_of(config, problem, self.measurer.environment.limits)


def kernel_of(config: Config, problem: Problem, limits: DeviceLimits) -> Hashable:
    """Return a key that is equal for configs that compile to the same binary."""
    if isinstance(config, TorchConfig):
        return None
    return get_backend(config.backend).build_key(config, Call.contiguous(problem), limits)


def _rivals_beaten(outcome: Outcome) -> int:
    return sum(time >= (outcome.time_us or 0) for time in (outcome.rivals_us or {}).values())


def _speedup(outcomes: Sequence[Outcome], config: Config) -> float:
    """Return a config's speed-up over torch among these outcomes, or 0 if it failed."""
    return next((outcome.speedup for outcome in outcomes if outcome.config == config), float(config == TorchConfig()))
