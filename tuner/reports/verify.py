"""`tuner verify`: checking and timing a table's rows on this GPU."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from tuning_tables import Bucket, Config, Entry, Index, Match, Problem, Row, TorchConfig
from tuning_tables.fallback_rows import LIBRARY
from tuning_tables.keys import engine_of

from ..measure import FINAL_ROUNDS, Measurer, Outcome, Status
from ..measure.cases import top_m
from ..measure.measurer import MeasureError
from ..search.range_check import Span, guarded_spans, probe_down
from .bench_results import LOSS

_REPEATS = 3
_TYPICAL = 4096
"""The N and K at which a wildcard row with no list of shapes is checked."""


class Finding(NamedTuple):
    """The result of checking one row."""

    row: Row
    entry: Entry
    problem: Problem
    verdict: str
    """One of "ok", "slower" (than torch), "wrong", and "unusable"."""
    speedup: float | None = None
    message: str = ""
    spans: Sequence[Span] = ()
    """The row's range as measured on this GPU. Empty for a wildcard row, or one that failed."""

    def to_json(self) -> dict[str, Any]:
        facts = {"verdict": self.verdict, "speedup": self.speedup, "message": self.message}
        return self.problem.to_json() | facts | {"location": self.entry.location, "row": self.row.to_json()}


def cases_of(entries: Sequence[Entry]) -> list[tuple[Match, Problem]]:
    """Return each row in use among these tables of one device, with the problem to check it at, sorted by weight.

    That includes the fallback rows, which serve under another release of cuBLASLt.
    """
    index = Index(entries, entries[0].table.device, entries[0].table.limits)
    exact = {(row.n, row.k) for entry in entries for row in entry.table.rows}
    untaken = next(weight for weight in ((n, _TYPICAL) for n in count(_TYPICAL, 256)) if weight not in exact)
    cases = []
    elsewhere = index.for_device(index.device, index.limits, {LIBRARY: "another release"})
    fallbacks = [match for match in elsewhere.serving([untaken]) if match.row.is_fallback]
    for match in (*index.serving([untaken]), *fallbacks):
        row = match.row
        decide = (elsewhere if row.is_fallback else index).decide
        for n, k in match.entry.table.weights_of(row) or [untaken]:
            weight = row.weight._replace(n=n, k=k)
            ms = (row.origin.m or 0, top_m(row.bucket, weight), row.m_min)
            m = next((m for m in ms if decide(weight, m).row is row), None)
            if m or not row.is_wildcard:  # other rows may have taken a shape over, or both ends of a range
                cases.append((match, Problem.of(weight, m or ms[1])))
    return sorted(cases, key=weight_order)


def weight_order(case: tuple[Match, Problem]) -> tuple[object, ...]:
    """Return a sort key that keeps each weight's cases together, since they share their tensors."""
    problem = case[1]
    return problem.n, problem.k, problem.op, problem.dims, problem.m


def verify_rows(
    cases: Sequence[tuple[Match, Problem]], measurer: Measurer, *, time_torch: bool = False
) -> Iterator[Finding]:
    """Yield a finding for each case. A `torch` row passes without running, unless `time_torch` is set."""
    limits = measurer.environment.limits
    reasons = [match.row.config.illegal_reason(problem.op, limits, *problem.weight.shape) for match, problem in cases]
    for (match, problem), reason in zip(cases, reasons, strict=True):
        measurer.expect(problem, [] if reason else [match.row.config])
    for (match, problem), reason in zip(cases, reasons, strict=True):
        passed = Finding(*match, problem, "ok", 1.0)
        if reason:
            yield _unusable(passed, reason)
        elif isinstance(match.row.config, TorchConfig) and not time_torch:
            yield passed
        else:
            try:
                yield _check(passed, measurer)
            except MeasureError as error:
                yield _unusable(passed, str(error))


def _check(passed: Finding, measurer: Measurer) -> Finding:
    """Check one row's output and speed. A batch-invariant row may lose to torch, which cannot replace it."""
    row, problem = passed.row, passed.problem
    raced = not row.batch_invariant
    race = partial(_race_again_if_lost, measurer) if raced else measurer.race
    (top,) = race(problem, [row.config], FINAL_ROUNDS)
    if top.status is not Status.OK:
        return _failed(passed, problem.m, top)
    spans = [Span(row.bucket, top, problem.m)]
    if raced:
        reach = Bucket(problem.m, problem.m) if row.is_wildcard else row.bucket
        probes = []
        for probe in probe_down(measurer, race, reach, problem, top):
            if probe.outcome.speedup < LOSS:
                return _failed(passed, probe.m, probe.outcome)
            probes.append(probe)
        spans = guarded_spans(reach, probes)
    return passed._replace(speedup=top.speedup, spans=() if row.is_wildcard else spans)


def _race_again_if_lost(measurer: Measurer, problem: Problem, configs: Sequence[Config], rounds: int) -> list[Outcome]:
    """Race the configs, and again while the first loses to torch, so that only a repeated loss counts."""
    outcomes = measurer.race(problem, configs, rounds)
    for _ in range(_REPEATS - 1):
        if outcomes[0].status is Status.OK and outcomes[0].speedup < LOSS:
            outcomes = measurer.race(problem, configs, FINAL_ROUNDS)
    return outcomes


def _unusable(passed: Finding, message: str) -> Finding:
    return passed._replace(verdict="unusable", speedup=None, message=message)


def _failed(passed: Finding, m: int, outcome: Outcome) -> Finding:
    if outcome.status is Status.OK:
        message = f"at M={m} it ran at {outcome.speedup:.2f} of {engine_of(passed.row.dims) or 'torch'}'s speed"
        return passed._replace(verdict="slower", speedup=outcome.speedup, message=message)
    verdict = "unusable" if outcome.status in (Status.UNBUILT, Status.REFUSED) else "wrong"
    return passed._replace(verdict=verdict, speedup=None, message=f"at M={m}: {outcome.message}")
