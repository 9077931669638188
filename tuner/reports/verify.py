"""Checking a table's rows on this card."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from tuning_tables import Entry, Index, Match, Problem, Row, TorchConfig, illegal_reason

from ..measure import FINAL_ROUNDS, Measurer, Status
from ..measure.measurer import MeasureError
from ..search.bucket import top_m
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

    def to_json(self) -> dict[str, Any]:
        facts = {"verdict": self.verdict, "speedup": self.speedup, "message": self.message}
        return self.problem._asdict() | facts | {"location": self.entry.location, "row": self.row.to_json()}


def cases_of(entries: Sequence[Entry]) -> list[tuple[Match, Problem]]:
    """Each row that serves among these tables of one device, at the M that it was measured at, grouped by weight."""
    index = Index(entries, entries[0].table.device, entries[0].table.limits)
    exact = {(row.n, row.k) for entry in entries for row in entry.table.rows}
    untaken = next(weight for weight in ((n, _TYPICAL) for n in count(_TYPICAL, 256)) if weight not in exact)
    cases = []
    for match in index.serving([untaken]):
        row = match.row
        for n, k in match.entry.table.weights_of(row) or [untaken]:
            ms = (row.origin.m or 0, max(row.m_min, top_m(row.bucket, n)), row.m_min)
            m = next((m for m in ms if index.lookup(m, n, k, row.op, row.batch_invariant).row is row), None)
            if m or not row.is_wildcard:  # other rows may have taken a shape over, or both ends of a range
                cases.append((match, Problem(row.op, m or ms[1], n, k)))
    return sorted(cases, key=lambda case: (case[1].n, case[1].k, case[1].op, case[1].m))


def verify_rows(cases: Sequence[tuple[Match, Problem]], measurer: Measurer) -> Iterator[Finding]:
    limits = measurer.environment.limits
    reasons = [illegal_reason(match.row.config, problem.op, limits, *problem[2:]) for match, problem in cases]
    for (match, problem), reason in zip(cases, reasons, strict=True):
        measurer.expect(problem, [] if reason else [match.row.config])
    for (match, problem), reason in zip(cases, reasons, strict=True):
        try:
            facts = ("unusable", None, reason) if reason else _check(match.row, problem, measurer)
        except MeasureError as error:
            facts = ("unusable", None, str(error))
        yield Finding(match.row, match.entry, problem, *facts)


def _check(row: Row, problem: Problem, measurer: Measurer) -> tuple[str, float | None, str]:
    """A loss counts only if it repeats. A batch-invariant row may lose, since torch is no choice there."""
    if isinstance(row.config, TorchConfig):
        return "ok", 1.0, ""
    for _ in range(_REPEATS):
        (outcome,) = measurer.race(problem, [row.config], FINAL_ROUNDS)
        if outcome.status is not Status.OK:
            return "unusable" if outcome.status in (Status.UNBUILT, Status.REFUSED) else "wrong", None, outcome.message
        if outcome.speedup >= LOSS or row.batch_invariant:
            return "ok", outcome.speedup, ""
    return "slower", outcome.speedup, f"it ran at {outcome.speedup:.2f} of torch's speed"
