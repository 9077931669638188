"""Tuning the fallbacks that stored cuBLASLt rows lack. The cuBLASLt rows themselves are never run."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from optuna.storages import InMemoryStorage

from tuning_tables import Bucket, Config, Entry, Match, Problem, Table
from tuning_tables.fallback_rows import needs_fallback
from tuning_tables.store import merge_into
from tuning_tables.table import without_fallbacks

from ..measure import Measurer
from ..measure.measurer import MeasureError
from ..search.fallback import fallback_candidates, fallback_problem, tune_fallback
from ..search.scope import Scope
from ..search.studies import Studies
from ..search.weight_search import History, WeightSearch
from ..sweep.job_runner import row_of
from .renewal import writable_path

_DEFAULT_BACKENDS = Scope(())


class Filled(NamedTuple):
    """One range that lacked a fallback: the file that now has it, or else why none does."""

    match: Match
    path: Path | None = None
    fault: str | None = None


def missing_fallbacks(matches: Iterable[Match], entries: Sequence[Entry]) -> list[Match]:
    """Return the cuBLASLt rows among `matches`, cut down to the ranges that have no fallback in these tables."""
    stored = [row for entry in entries for row in entry.table.rows if row.is_fallback]
    exact = (match for match in matches if needs_fallback(match.row.config) and not match.row.is_wildcard)
    return [Match(piece, entry) for row, entry in exact for piece in without_fallbacks([row], stored)]


def fill_fallbacks(missing: Sequence[Match], entries: Sequence[Entry], measurer: Measurer) -> Iterator[Filled]:
    """Tune and save one range at a time, so that a stop loses little."""
    environment = measurer.environment
    search = WeightSearch(measurer, Studies(InMemoryStorage(), ""), _DEFAULT_BACKENDS, History())
    plans: list[tuple[Match, Path, Problem, list[Config]]] = []
    for match in missing:
        row, entry = match
        if not (path := writable_path(entry, environment.device)):
            yield Filled(match, fault=f"{entry.location} is a server's table, an opt-in one, or for another GPU")
            continue
        problem = fallback_problem(measurer, row.key, row.bucket, row.problem.m)
        candidates = fallback_candidates(measurer, _DEFAULT_BACKENDS, problem, _neighbours(problem, entries))
        measurer.expect(problem, candidates)
        plans.append((match, path, problem, candidates))
    for match, path, problem, candidates in plans:
        try:
            spans = tune_fallback(search, match.row.bucket, problem, candidates)
        except MeasureError as error:
            yield Filled(match, fault=str(error))
            continue
        rows = [row_of(match.row.key.fallback, span, measurer) for span in spans]
        merge_into(path, Table(match.entry.table.name, environment.device, environment.limits).with_rows(rows))
        yield Filled(match, path)


def _neighbours(problem: Problem, entries: Sequence[Entry]) -> list[Config]:
    """Return the configs of the rows with this N and K, nearest in M first. Those of the same op come before others."""

    def distance(bucket: Bucket) -> int:
        return max(bucket.m_min - problem.m, problem.m - (bucket.m or problem.m), 0)

    rows = [row for entry in entries for row in entry.table.rows if row.key.shape == problem.weight.shape]
    rows.sort(key=lambda row: (row.op != problem.op, distance(row.bucket)))
    return [row.config for row in rows]
