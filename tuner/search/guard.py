"""Racing a row's config against torch down its whole range of M, and giving torch the parts where it loses.

Torch's time does not fall smoothly with M: its library changes tile, and some M suit a tile exactly.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from tuning_tables import Bucket, Config, Problem, TorchConfig

from ..measure import FINAL_ROUNDS, Measurer, Outcome, Status

Race = Callable[[Problem, Sequence[Config], int], list[Outcome]]

_ROUNDS = 6
_STEPS = ((8, 1), (1024, 16), (2048, 32), (4096, 64), (8192, 128), (16384, 256))
"""Up to each M, the spacing of the values that may be probed."""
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


def spaced(steps: Sequence[tuple[int, int]], bucket: Bucket, top: int) -> set[int]:
    """The multiples of each step up to its bound, that lie in the bucket below `top`."""
    bounds = zip((0, *(bound for bound, _ in steps)), steps, strict=False)
    every = (m for below, (bound, step) in bounds for m in range(below // step * step + step, bound + 1, step))
    return {m for m in every if bucket.m_min <= m < top}


def probe_down(measurer: Measurer, race: Race, bucket: Bucket, top: Problem, outcome: Outcome) -> list[Probe]:
    """From `top`, where the config had this outcome, to the bucket's low end.

    An M is passed over if torch would be slower there, even at its best rate so far, than the config was above it.
    """
    config, probes = outcome.config, [Probe(top.m, outcome, outcome.for_torch())]
    us_per_token = (outcome.baseline_us or 0) / top.m
    for m in sorted({*spaced(_STEPS, bucket, top.m), bucket.m_min} - {top.m}, reverse=True):
        problem, above_us = top._replace(m=m), probes[-1].outcome.time_us
        safe = m > bucket.m_min and above_us is not None and above_us < m * us_per_token
        if not safe and measurer.knows(problem, config):
            ours, torch = race(problem, [config, TorchConfig()], _ROUNDS)
            if ours.speedup < 1 and ours.speedup + ours.noise > _CLEAR_WIN:
                ours, torch = race(problem, [config, TorchConfig()], FINAL_ROUNDS)
            if torch.status is Status.OK and torch.time_us:
                probes.append(Probe(m, ours, torch))
                us_per_token = min(us_per_token, torch.time_us / m)
    return probes


def guarded_spans(bucket: Bucket, probes: Sequence[Probe]) -> list[Span]:
    """They cover the bucket, from the top down. The M between a win and a loss go to torch."""
    wins: list[bool] = []
    for probe in probes:
        wins.append(probe.outcome.speedup >= (1 if not wins or wins[-1] else _CLEAR_WIN))
    runs = [(won, [probe for _, probe in run]) for won, run in groupby(zip(wins, probes, strict=True), lambda x: x[0])]
    spans, upper = [], bucket.m
    for at, (won, run) in enumerate(runs):
        lower = bucket.m_min if at == len(runs) - 1 else run[-1].m if won else runs[at + 1][1][0].m + 1
        spans.append(Span(Bucket(lower, upper), run[0].outcome if won else run[0].torch, run[0].m))
        upper = lower - 1
    return spans
