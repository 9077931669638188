"""Racing a row's config against torch down its whole range of M, and giving torch the parts where it loses.

Torch's time does not fall smoothly with M. Some M suit one of its tiles exactly, and its library often gives a
round M another kernel than the M just below, which may be much faster or much slower.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tuning_tables import Bucket, Config, Problem, TorchConfig

from ..measure import FINAL_ROUNDS, Measurer, Outcome, Status

Race = Callable[[Problem, Sequence[Config], int], list[Outcome]]

_ROUNDS = 6
_STEPS = ((8, 1), (1024, 16), (2048, 32), (4096, 64), (8192, 128), (16384, 256))
"""Up to each M, the spacing of the round values that may be probed, each with the M just below it."""
_CLEAR_WIN = 1.015
"""Beside a loss, a smaller gain than this is not worth a row."""


class Span(NamedTuple):
    """A range of M, its config's outcome, and the M at which that was measured."""

    bucket: Bucket
    outcome: Outcome
    m: int


class Probe(NamedTuple):
    m: int
    outcome: Outcome
    torch: Outcome
    wins: bool


def spaced(steps: Sequence[tuple[int, int]], bucket: Bucket, top: int) -> set[int]:
    """The multiples of each step up to its bound, that lie in the bucket below `top`."""
    bounds = zip((0, *(bound for bound, _ in steps)), steps, strict=False)
    every = (m for below, (bound, step) in bounds for m in range(below // step * step + step, bound + 1, step))
    return {m for m in every if bucket.m_min <= m < top}


def probe_down(measurer: Measurer, race: Race, bucket: Bucket, top: Problem, outcome: Outcome) -> Iterator[Probe]:
    """From `top`, where the config had this outcome, to the bucket's low end.

    An M is passed over if torch would be slower there, even at its best rate so far, than the config was above it.
    """
    config, above = outcome.config, Probe(top.m, outcome, outcome.for_torch(), outcome.speedup >= 1)
    yield above
    us_per_token = (outcome.baseline_us or 0) / top.m
    rounded, required = spaced(_STEPS, bucket, top.m), {top.m - 1, bucket.m_min}
    for m in sorted({*rounded, *(each - 1 for each in rounded), *required}, reverse=True):
        problem, above_us = top._replace(m=m), above.outcome.time_us
        safe = m not in required and above_us is not None and above_us < m * us_per_token
        if bucket.m_min <= m < top.m and not safe and measurer.knows(problem, config):
            probe = _probe(race, problem, config, above.wins)
            if probe.torch.status is Status.OK and probe.torch.time_us:
                above, us_per_token = probe, min(us_per_token, probe.torch.time_us / m)
                yield probe


def _probe(race: Race, problem: Problem, config: Config, wins_above: bool) -> Probe:
    """One that would start a span is raced again by the whole protocol, since a row will keep its times."""
    needed = 1 if wins_above else _CLEAR_WIN
    ours, torch = race(problem, [config, TorchConfig()], _ROUNDS)
    if (ours.speedup >= needed) != wins_above and torch.rounds < FINAL_ROUNDS:
        if ours.status is Status.OK:
            ours, torch = race(problem, [config, TorchConfig()], FINAL_ROUNDS)
        else:  # a second try could hide a fault that comes and goes
            (torch,) = race(problem, [TorchConfig()], FINAL_ROUNDS)
    return Probe(problem.m, ours, torch, ours.speedup >= needed)


def guarded_spans(bucket: Bucket, probes: Iterable[Probe]) -> list[Span]:
    """They cover the bucket, from the top down. The M between a win and a loss go to torch."""
    runs = [(won, list(run)) for won, run in groupby(probes, lambda probe: probe.wins)]
    spans, upper = [], bucket.m
    for at, (won, run) in enumerate(runs):
        lower = bucket.m_min if at == len(runs) - 1 else run[-1].m if won else runs[at + 1][1][0].m + 1
        spans.append(Span(Bucket(lower, upper), run[0].outcome if won else run[0].torch, run[0].m))
        upper = lower - 1
    return spans
