"""Checking a table's rows on this card."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tuning_tables import Problem, Row, Table, TorchConfig, illegal_reason

from ..measure import FINAL_ROUNDS, Measurer, Status
from ..measure.measurer import MeasureError
from ..search.bucket import top_m
from .bench_cases import LOSS

_REPEATS = 3
_WILDCARD_SHAPE = (4096, 4096)


class Finding(NamedTuple):
    row: Row
    problem: Problem
    verdict: str
    """One of "ok", "slower" (than torch), "wrong", and "unusable"."""
    speedup: float | None = None
    message: str = ""

    def to_json(self) -> dict[str, Any]:
        facts = {"verdict": self.verdict, "speedup": self.speedup, "message": self.message}
        return self.problem._asdict() | facts | {"row": self.row.to_json()}


def problems_of(table: Table) -> list[tuple[Row, Problem]]:
    """Each row at the M that it was measured at, grouped by weight."""
    cases = []
    for row in table.rows:
        for n, k in (table.shapes or [_WILDCARD_SHAPE]) if row.is_wildcard else [(row.n, row.k)]:
            measured = row.origin.m if row.origin.m and row.bucket.holds(row.origin.m) else None
            cases.append((row, Problem(row.op, measured or max(row.m_min, top_m(row.bucket, n)), n, k)))
    return sorted(cases, key=lambda case: (case[1].n, case[1].k, case[1].op, case[1].m))


def verify_rows(cases: Sequence[tuple[Row, Problem]], measurer: Measurer) -> Iterator[Finding]:
    limits = measurer.environment.limits
    reasons = [illegal_reason(row.config, row.op, limits, problem.n, problem.k) for row, problem in cases]
    for (row, problem), reason in zip(cases, reasons, strict=True):
        measurer.expect(problem, [] if reason else [row.config])
    for (row, problem), reason in zip(cases, reasons, strict=True):
        try:
            yield Finding(row, problem, "unusable", message=reason) if reason else _check(row, problem, measurer)
        except MeasureError as error:
            yield Finding(row, problem, "unusable", message=str(error))


def _check(row: Row, problem: Problem, measurer: Measurer) -> Finding:
    """A loss counts only if it repeats. A batch-invariant row may lose, since torch is no choice there."""
    if isinstance(row.config, TorchConfig):
        return Finding(row, problem, "ok", 1.0)
    for _ in range(_REPEATS):
        (outcome,) = measurer.race(problem, [row.config], FINAL_ROUNDS)
        if outcome.status is not Status.OK:
            verdict = "unusable" if outcome.status in (Status.UNBUILT, Status.REFUSED) else "wrong"
            return Finding(row, problem, verdict, message=outcome.message)
        if outcome.speedup >= LOSS or row.batch_invariant:
            return Finding(row, problem, "ok", outcome.speedup)
    return Finding(row, problem, "slower", outcome.speedup, f"it ran at {outcome.speedup:.2f} of torch's speed")
