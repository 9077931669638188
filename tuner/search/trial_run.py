"""Optuna's trials for one problem, measured a batch at a time."""

from collections.abc import Callable
from typing import cast

from optuna import Study
from optuna.trial import TrialState

from tuning_tables import Problem

from ..measure import Measurer, Outcome, Status
from .sampler import PoolSampler, distributions
from .studies import now

SCREEN_ROUNDS = 4
_FIRST_BATCH, _BATCH = 10, 7


def run_trials(
    study: Study, measurer: Measurer, problem: Problem, trials: int, after_batch: Callable[[], bool] = lambda: True
) -> list[Outcome]:
    """Run trials until the study has `trials` outcomes or `after_batch` returns False, and return all its outcomes.

    The study's sampler is a `PoolSampler`. A trial's value is its time divided by torch's in the same race,
    since clocks drift between batches.
    """
    kept = (trial.user_attrs.get("outcome") for trial in study.get_trials(deepcopy=False))
    outcomes = [Outcome.from_json(stored) for stored in kept if stored]
    sampler, observed = cast(PoolSampler, study.sampler), 0
    while len(outcomes) < trials:
        torch_us = next((outcome.baseline_us for outcome in outcomes if outcome.baseline_us), 0)
        for outcome in outcomes[observed:]:
            sampler.observe(outcome.config, torch_us / outcome.speedup if outcome.speedup else None)
        observed, left = len(outcomes), trials - len(outcomes)
        most = _BATCH if outcomes else _FIRST_BATCH
        batch = sampler.plan(left if left <= most + 2 else most)
        if not batch:
            break
        results = measurer.race(problem, [candidate.config for candidate in batch], SCREEN_ROUNDS)
        for candidate, outcome in zip(batch, results, strict=True):
            trial = study.ask(distributions(candidate))
            trial.set_user_attr("outcome", outcome.to_json() | {"date": now()})
            if outcome.status is Status.OK:
                study.tell(trial, 1 / outcome.speedup)
            else:
                study.tell(trial, state=TrialState.FAIL)
        outcomes += results
        if not after_batch():
            break
    return outcomes
