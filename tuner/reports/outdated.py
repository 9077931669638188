"""Finding the rows in use that were measured under other versions, or that never raced an installed engine's kernel."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from dispatch.backends.staleness import stale_rows
from tuning_tables import Bucket, Index, Match, Problem, Row, TorchConfig, WeightKey
from tuning_tables.keys import ENGINES, engine_of
from tuning_tables.rivals import (
    engine_calls,
    engine_in,
    kernel_phrase,
    packages_of,
    raced_rivals,
    rival_us,
    stock_rivals,
)

from ..measure import Measurer
from ..measure.cases import top_m
from ..measure.measurer import MeasureError


def rows_in_use(index: Index) -> Iterator[Match]:
    """Yield the stored rows that come first for some M. Each is cut to the ranges of M in which it does.

    Rows for the MoE kernel of an engine that the index's versions lack are left out.
    """
    stored = {id(row) for entry in index.entries for row in entry.table.rows}
    for match in index.serving():
        row, entry = match
        if id(row) not in stored or engine_of(row.dims) not in (None, *index.versions):
            continue
        if row.is_wildcard:
            yield match
        else:
            yield from (Match(row.with_bucket(bucket), entry) for bucket in _ranges_served(index, row))


def unrunnable_rows(index: Index) -> list[Match]:
    """Return the rows that would be in use, but are tied to another release of a library than the index's."""
    any_release = index.for_device(index.device, index.limits)
    return [match for match in any_release.serving() if match.row.config.version_fault(index.versions)]


def _ranges_served(index: Index, row: Row) -> list[Bucket]:
    edges, decisions = index.resolved(row.weight)
    ranges: list[Bucket] = []
    for below, top, decision in zip(edges, [*edges[1:], None], decisions[1:], strict=True):
        if decision.row is row:
            ranges.append(Bucket(ranges.pop().m_min if ranges and ranges[-1].m == below else below + 1, top))
    return ranges


def case_of(match: Match) -> tuple[Match, Problem]:
    """Return an exact row with the problem to race it at: where it was measured, or else the top of its range."""
    row = match.row
    m = row.origin.m if row.origin.m and row.bucket.holds(row.origin.m) else top_m(row.bucket, row.weight)
    return match, Problem.of(row.weight, m)


def outdated_rows(matches: Sequence[Match], measurer: Measurer) -> list[tuple[Match, tuple[str, ...]]]:
    """Return the rows that are outdated on the measurer's GPU, each with the reasons."""
    versions, kernels = measurer.environment.versions, _EngineKernels(measurer)
    reasons = [match.row.origin.changes(_comparable(match.row, versions)) for match in matches]
    current = [at for at, found in enumerate(reasons) if not found]
    for at, found in zip(current, stale_rows([matches[at] for at in current], {}), strict=True):
        reasons[at] = found or tuple(kernels.unraced_by(matches[at].row))
    return [(match, found) for match, found in zip(matches, reasons, strict=True) if found]


def _comparable(row: Row, versions: Mapping[str, str]) -> Mapping[str, str]:
    """Return `versions` without the libraries that the row raced only in an engine which is not installed here.

    Both engines bring FlashInfer and DeepGEMM, each in a release of its own.
    """
    absent = {name for name in row.origin.rivals_us if engine_in(name) not in (None, *versions)}
    theirs = packages_of(absent) - packages_of(row.origin.rivals_us.keys() - absent)
    return {name: release for name, release in versions.items() if name not in theirs}


class _EngineKernels:
    """The kernels that the installed engines run here. A stock kernel may be missing, as without a CUDA toolkit."""

    def __init__(self, measurer: Measurer) -> None:
        self._measurer, self._arch = measurer, measurer.environment.limits.arch
        self._engines = [engine for engine in ENGINES if engine in measurer.environment.versions]
        self._working: set[tuple[str, str]] = set()
        """The pairs of an op and a stock kernel that have run here."""
        self._replacements: dict[tuple[WeightKey, str], str | None] = {}

    def unraced_by(self, row: Row) -> Iterator[str]:
        """Yield a reason for each kernel that an engine runs in the row's range, and that the row has no time of."""
        if row.is_wildcard:
            return
        for engine in (each for each in self._engines if engine_calls(each, row.weight, self._arch)):
            for stock, bucket in stock_rivals(engine, row.weight, self._arch):
                if not bucket.overlaps(row.bucket) or rival_us(row, stock, self._arch):
                    continue
                running = self._running(engine, stock, Problem.of(row.weight, max(bucket.m_min, row.m_min)))
                if running and not rival_us(row, running, self._arch):
                    yield f"it has not raced {kernel_phrase(running)}"

    def _running(self, engine: str, stock: str, problem: Problem) -> str | None:
        """Return `stock` if it runs here, or else the engine's next choice, or None. One round of a race shows that."""
        if (problem.op, stock) in self._working:
            return stock
        if (key := (problem.weight, stock)) not in self._replacements:
            ran: Mapping[str, float] = {}
            with suppress(MeasureError):
                ran = self._measurer.race(problem, [TorchConfig()], 1)[0].rivals_us or {}
            choices = (stock, *raced_rivals(engine, problem.weight, problem.m))
            self._replacements[key] = next((name for name in choices if name in ran), None)
            if stock in ran:
                self._working.add((problem.op, stock))
        return self._replacements[key]
