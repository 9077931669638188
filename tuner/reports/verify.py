"""Checking a table's rows on this card."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from tuning_tables import Bucket, Entry, Index, Match, Problem, Row, TorchConfig, illegal_reason
from tuning_tables.rows import RowKey

from ..measure import FINAL_ROUNDS, Measurer, Outcome, Status
from ..measure.measurer import MeasureError
from ..search.bucket import top_m
from ..search.guard import Probe, Span, guarded_spans, probe_down
from .bench_cases import LOSS

_REPEATS = 3
_TYPICAL = 4096
"""N and K for a wildcard row that serves them all."""


class Finding(NamedTuple):
    row: Row
    entry: Entry
    problem: Problem
    verdict: str
    """One of "ok", "slower" (than torch), "wrong", and "unusable"."""
    speedup: float | None = None
    message: str = ""
    spans: Sequence[Span] = ()
    """The row's range as this card would have it, if the row passed and no other row cuts into it."""

    def to_json(self) -> dict[str, Any]:
        facts = {"verdict": self.verdict, "speedup": self.speedup, "message": self.message}
        return self.problem._asdict() | facts | {"location": self.entry.location, "row": self.row.to_json()}


class Case(NamedTuple):
    match: Match
    problem: Problem
    whole: bool
    """Whether the row is for this weight alone, and serves all of its range."""


def cases_of(entries: Sequence[Entry]) -> list[Case]:
    """Each row that serves among these tables of one device, at the M that it was measured at, grouped by weight."""
    index = Index(entries, entries[0].table.device, entries[0].table.limits)
    exact = {(row.n, row.k) for entry in entries for row in entry.table.rows}
    untaken = next(weight for weight in ((n, _TYPICAL) for n in count(_TYPICAL, 256)) if weight not in exact)
    cases, serving = [], index.serving([untaken])
    rows: dict[RowKey, list[Row]] = defaultdict(list)
    for row, _ in serving:
        rows[row.key].append(row)
    for match in serving:
        row = match.row
        starts = [other.m_min for other in rows[row.key] if row.bucket.holds(other.m_min)]
        whole = not row.is_wildcard and all(
            index.lookup(m, row.n, row.k, row.op, row.batch_invariant).row is row for m in starts
        )
        for n, k in match.entry.table.weights_of(row) or [untaken]:
            ms = (row.origin.m or 0, max(row.m_min, top_m(row.bucket, n)), row.m_min)
            m = next((m for m in ms if index.lookup(m, n, k, row.op, row.batch_invariant).row is row), None)
            if m or not row.is_wildcard:  # other rows may have taken a shape over, or both ends of a range
                cases.append(Case(match, Problem(row.op, m or ms[1], n, k), whole))
    return sorted(cases, key=lambda case: (*case.problem[2:], *case.problem[:2]))


def verify_rows(cases: Sequence[Case], measurer: Measurer) -> Iterator[Finding]:
    limits = measurer.environment.limits
    reasons = [illegal_reason(match.row.config, problem.op, limits, *problem[2:]) for match, problem, _ in cases]
    for (match, problem, _), reason in zip(cases, reasons, strict=True):
        measurer.expect(problem, [] if reason else [match.row.config])
    for (match, problem, whole), reason in zip(cases, reasons, strict=True):
        passed = Finding(*match, problem, "ok", 1.0)
        try:
            if reason:
                raise MeasureError(reason)
            finding = passed if isinstance(match.row.config, TorchConfig) else _check(passed, whole, measurer)
        except MeasureError as error:
            finding = Finding(*match, problem, "unusable", None, str(error))
        yield finding


def _check(passed: Finding, whole: bool, measurer: Measurer) -> Finding:
    """A batch-invariant row may lose, since torch is no choice there."""
    row, _, problem = passed[:3]
    (top,) = measurer.race(problem, [row.config], FINAL_ROUNDS)
    if top.status is not Status.OK:
        return _failed(passed, problem.m, top)
    if row.batch_invariant:
        return passed._replace(speedup=top.speedup, spans=[Span(row.bucket, top, problem.m)] * whole)
    probes = probe_down(measurer, measurer.race, row.bucket if whole else Bucket(problem.m, problem.m), problem, top)
    for probe in probes:
        if loss := _repeated_loss(probe, problem, measurer):
            return _failed(passed, probe.m, loss)
    return passed._replace(speedup=top.speedup, spans=guarded_spans(row.bucket, probes) * whole)


def _repeated_loss(probe: Probe, top: Problem, measurer: Measurer) -> Outcome | None:
    outcome = probe.outcome
    for _ in range(_REPEATS - 1):
        if outcome.status is Status.OK and outcome.speedup < LOSS:
            (outcome,) = measurer.race(top._replace(m=probe.m), [outcome.config], FINAL_ROUNDS)
    return outcome if outcome.speedup < LOSS else None


def _failed(passed: Finding, m: int, outcome: Outcome) -> Finding:
    if outcome.status is Status.OK:
        message = f"at M={m} it ran at {outcome.speedup:.2f} of torch's speed"
        return passed._replace(verdict="slower", speedup=outcome.speedup, message=message)
    verdict = "unusable" if outcome.status in (Status.UNBUILT, Status.REFUSED) else "wrong"
    return passed._replace(verdict=verdict, speedup=None, message=f"at M={m}: {outcome.message}")
