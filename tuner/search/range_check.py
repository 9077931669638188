"""Checking a winner against its baselines over its whole range of M, and giving torch the parts where it loses.

Torch's time does not fall smoothly with M. Some M suit one of its tiles exactly, and its library often gives a
round M another kernel than the M just below, which may be much faster or much slower. An engine's kernel is no
smoother, so a range is also split wherever the row goes from beating that kernel to losing to it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from tuning_tables import Bucket, Config, Problem, TorchConfig
from tuning_tables.keys import engine_of, is_chained
from tuning_tables.rivals import STAND_IN, engine_in

from ..measure import FINAL_ROUNDS, Measurer, Outcome, Status
from ..measure.cases import tuning_of

Race = Callable[[Problem, Sequence[Config], int], list[Outcome]]

_TORCH = TorchConfig.backend
_ROUNDS = 6
_CLEAR_WIN = 1.015
"""Next to an M where the config lost, a smaller gain than this is not worth a row."""
_WORTH_PROBING = 1.03
"""A thinner lead over torch needs dozens of probes in each bucket. A sweep that is short of time gives it up."""


class Span(NamedTuple):
    """A range of M, the outcome of the config that serves it, and the M at which that was measured."""

    bucket: Bucket
    outcome: Outcome
    m: int


class RangeProbe(NamedTuple):
    """The result of racing a config against torch and the engines' kernels at one M."""

    m: int
    outcome: Outcome
    torch: Outcome
    beaten: frozenset[str]
    """The baselines that lose at this M: "torch" if the config serves it, and the engines' kernels that lose to
    whichever does.
    """

    @property
    def verdict(self) -> tuple[frozenset[str], frozenset[str]]:
        """The baselines that lost, and the engines' kernels that ran. A row covers only M with equal verdicts."""
        return self.beaten, frozenset(_rivals_us(self.torch))

    @property
    def serving(self) -> Outcome:
        return self.outcome if _TORCH in self.beaten else self.torch


def probe_down(
    measurer: Measurer,
    race: Race,
    bucket: Bucket,
    top: Problem,
    outcome: Outcome,
    has_time: Callable[[], bool] = lambda: True,
) -> Iterator[RangeProbe]:
    """Yield probes of a config from `top`, where it had this outcome, down to the bucket's low end.

    An M is skipped if every baseline, even at its best time per token so far, would be slower there than the config was
    at the larger M. Once `has_time` is false, only the probes that keep a caller from a loss are made.
    """
    config, above = outcome.config, _judged(top, outcome, outcome.for_torch())
    yield above
    if not (rival_times := _rivals_us(outcome)):
        return
    us_per_token = {name: time / top.m for name, time in rival_times.items()}
    engines = rival_times.keys() - {_TORCH}
    for_engines_only = bool(engines) and is_chained(top.dims)  # whose calls would not run torch
    probes = tuning_of(top.op).probes(bucket, top, measurer.environment.limits.l2_bytes, rival_times)
    probes |= _rival_edges(measurer, bucket, top)
    for m, required in sorted(probes.items(), reverse=True):
        problem, above_us = top._replace(m=m), above.outcome.time_us
        is_hurried = not has_time()
        to_beat = engines if is_hurried and for_engines_only else us_per_token.keys()
        if is_hurried and above.beaten.isdisjoint(to_beat):
            return  # its callers keep their own kernel for the rest of the range
        safe = not required and above_us is not None and all(above_us < m * us_per_token[name] for name in to_beat)
        if not bucket.m_min <= m < top.m or safe or not measurer.knows(problem, config):
            continue
        if is_hurried and not engines and above.outcome.speedup < _WORTH_PROBING:
            (torch,) = race(problem, [TorchConfig()], FINAL_ROUNDS)
            probe = _judged(problem, torch, torch)
        else:
            probe = _probe(race, problem, config, above)
        if probe.torch.status is Status.OK:
            for name, time in _rivals_us(probe.torch._replace(config=config)).items():
                us_per_token[name] = min(us_per_token.get(name, math.inf), time / m)
            above = probe
            yield probe


def _rival_edges(measurer: Measurer, bucket: Bucket, top: Problem) -> dict[int, bool]:
    """Return the M on both sides of each point where an engine, as the baseline, changes its default config."""
    own = measurer.own_configs(top, Bucket(bucket.m_min, top.m)) if engine_of(top.dims) else ()
    return {m: True for piece, _ in own[1:] for m in (piece.m_min - 1, piece.m_min)}


def _rivals_us(outcome: Outcome) -> dict[str, float]:
    """Return the times, by name, of the baselines that the outcome's config must beat."""
    engines = {name: time for name, time in (outcome.rivals_us or {}).items() if engine_in(name) or name == STAND_IN}
    is_ours = outcome.baseline_us and not isinstance(outcome.config, TorchConfig)
    return engines | {_TORCH: outcome.baseline_us or 0} if is_ours else engines


def _judged(problem: Problem, ours: Outcome, torch: Outcome, beaten_above: frozenset[str] | None = None) -> RangeProbe:
    """Return the probe for one race. A baseline that won at the previous, larger M must lose by a clear margin."""

    def beaten_by(outcome: Outcome) -> set[str]:
        margins = {name: time / outcome.time_us for name, time in _rivals_us(outcome).items() if outcome.time_us}
        if _TORCH in margins:
            margins[_TORCH] *= tuning_of(problem.op).torch_handicap(problem, outcome.baseline_us)
        lenient = margins if beaten_above is None else beaten_above
        return {name for name, margin in margins.items() if margin >= (1 if name in lenient else _CLEAR_WIN)}

    own = beaten_by(ours)
    return RangeProbe(problem.m, ours, torch, frozenset(own if _TORCH in own else beaten_by(torch)))


def _probe(race: Race, problem: Problem, config: Config, above: RangeProbe) -> RangeProbe:
    """Race a config at one M. A result that would start a new span is timed again in full, since a row stores it."""
    ours, torch = race(problem, [config, TorchConfig()], _ROUNDS)
    if _judged(problem, ours, torch, above.beaten).verdict != above.verdict and torch.rounds < FINAL_ROUNDS:
        if ours.status is Status.OK:
            ours, torch = race(problem, [config, TorchConfig()], FINAL_ROUNDS)
        else:  # a second try could hide a fault that comes and goes
            (torch,) = race(problem, [TorchConfig()], FINAL_ROUNDS)
    probe = _judged(problem, ours, torch, above.beaten)
    if probe.verdict == above.verdict:
        return probe
    # An engine will go by the row's times alone, with no margin.
    return _judged(problem, ours, torch, probe.beaten.union(_rivals_us(torch)))


def guarded_spans(bucket: Bucket, probes: Iterable[RangeProbe]) -> list[Span]:
    """Return spans that cover the bucket, largest M first. An M between two unlike probes joins the worse one."""

    def standing(probe: RangeProbe) -> tuple[bool, int]:
        return _TORCH in probe.beaten, len(probe.beaten)

    runs = [list(run) for _, run in groupby(probes, lambda probe: probe.verdict)]
    gaps = ((above[-1], below[0]) for above, below in pairwise(runs))
    lows = [above.m if standing(above) > standing(below) else below.m + 1 for above, below in gaps]
    highs = [bucket.m, *(low - 1 for low in lows)]
    return [
        Span(Bucket(low, high), run[0].serving, run[0].m)
        for run, low, high in zip(runs, [*lows, bucket.m_min], highs, strict=True)
    ]
