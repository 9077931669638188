"""Running one job on one measurer: opening its studies, tuning each bucket and making the rows."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, groupby
from pathlib import Path

from filelock import BaseFileLock, Timeout
from optuna.storages import BaseStorage

from tuning_tables import Origin, Problem, Row, WeightKey
from tuning_tables.codec import RowReader
from tuning_tables.files import naming
from tuning_tables.table import name_from, without_fallbacks

from .. import DEFAULT_TRIALS
from ..measure import Measurer
from ..measure.measurer import MeasureError
from ..measure.trials import trials_dir, write_trials
from ..search.bucket import tune_bucket
from ..search.engine_rows import engine_seeds, with_own_configs
from ..search.fallback import fallback_spans
from ..search.max_configs import published_configs
from ..search.range_check import Span
from ..search.scope import Scope
from ..search.studies import now, open_studies, studies_lock
from ..search.weight_search import History, WeightSearch
from .budget import Budget
from .jobs import Task


@dataclass(frozen=True)
class SweepSettings:
    """The options of one sweep. `name` is its table's."""

    name: str
    scope: Scope
    trials: int = DEFAULT_TRIALS
    fresh: bool = False
    database: BaseStorage | None = None
    on_wait: Callable[[str], object] = lambda _: None
    """Called with a message when another sweep holds the lock on a weight's studies."""
    races_again: bool = False
    """Whether a bucket that an earlier sweep finished keeps only its trials, since its rows lack a rival."""


@dataclass(frozen=True)
class Finished:
    """The result of one task: its rows, or why it has none."""

    task: Task
    rows: tuple[Row, ...] = ()
    resumed: bool = False
    fault: str | None = None


@dataclass(eq=False)
class Assignment:
    """A job in progress, with all the state that another measurer needs to take it over."""

    left: deque[Task]
    history: History
    begun: set[WeightKey] = field(default_factory=set)
    """The weights whose earlier studies `--fresh` has already dropped."""
    rows: list[Row] = field(default_factory=list)
    """The rows of its finished tasks."""

    @property
    def in_decode(self) -> bool:
        return any(task.is_decode for task in tuple(self.left))


def run_job(
    assignment: Assignment, measurer: Measurer, settings: SweepSettings, budget: Budget
) -> Generator[Finished, None, None]:
    """Run an assignment's tasks, removing and yielding each as it finishes, until the budget is spent."""
    environment = measurer.environment
    for weight, tasks in groupby(tuple(assignment.left), key=lambda task: task.weight):
        scope = settings.scope.of_weight(weight)
        if assignment.left[0].needs_plain_rows and assignment.rows:
            measurer.use_rows(assignment.rows)
        dims = (name_from(f"{name} {value}") for name, value in weight.dims)
        study_key = "_".join((weight.op, f"{weight.n}x{weight.k}", *dims, scope.label))
        lock = studies_lock(environment, study_key)
        with naming(Path(lock.lock_file).parent), _locked(lock, budget, str(weight), settings) as ours:
            if not ours:
                return
            fresh = settings.fresh and weight not in assignment.begun
            assignment.begun.add(weight)
            studies = open_studies(environment, study_key, settings.database, fresh=fresh)
            try:
                for task in tasks:
                    if budget.spent:
                        return
                    has_time = budget.share(task.reserved_seconds)
                    search = WeightSearch(measurer, studies, scope, assignment.history, has_time)
                    finished = _run_task(task, search, settings)
                    assignment.left.popleft()
                    assignment.rows += finished.rows
                    yield finished
            finally:
                if trials := list(studies.trials(weight)):
                    file = f"{study_key}_{studies.ledger.user_attrs['started']}.parquet"
                    write_trials(trials_dir(environment.device, settings.name) / file, trials, environment)


@contextmanager
def _locked(lock: BaseFileLock, budget: Budget, what: str, settings: SweepSettings) -> Iterator[bool]:
    """Hold the lock and yield True, or yield False if the budget is spent while waiting for it."""
    for attempt in count():
        if budget.spent:
            break
        with suppress(Timeout):
            lock.acquire(timeout=0.5)
            break
        if not attempt:
            settings.on_wait(f"Waiting for another sweep that is tuning {what}.")
    try:
        yield lock.is_locked
    finally:
        lock.release()


def _run_task(task: Task, search: WeightSearch, settings: SweepSettings) -> Finished:
    """Return a task's rows: those that an earlier sweep finished, or else those of a new search."""
    measurer, studies = search.measurer, search.studies
    entry = f"M={task.bucket} wanted={list(task.wanted)} trials={settings.trials}"
    if not settings.races_again and (stored := studies.ledger.user_attrs.get(entry)):
        read = (RowReader().read(row, number) for number, row in enumerate(stored, 1))
        rows = tuple(row for row in read if isinstance(row, Row))
        if not without_fallbacks(rows, rows):  # an earlier release stored none
            return Finished(task, rows, resumed=True)
    try:
        seeds = [*published_configs(task.top), *engine_seeds(task.top, measurer, search.history)]
        spans = tune_bucket(search, task.weight, task.bucket, settings.trials, seeds, task.wanted)
        spans = list(with_own_configs(task.weight, spans, measurer))
        fallbacks = fallback_spans(search, task.weight, spans)
    except MeasureError as error:
        return Finished(task, fault=str(error))
    weight = task.weight._replace(batch_invariant=settings.scope.batch_invariant)
    rows = tuple(row_of(weight, span, measurer) for span in spans)
    rows += tuple(row_of(weight.fallback, span, measurer) for span in fallbacks)
    if search.may_go_on():  # what a budget cut short is taken further next time
        studies.ledger.set_user_attr(entry, [row.to_json() for row in rows])
        studies.save()
    return Finished(task, rows)


def row_of(key: WeightKey, span: Span, measurer: Measurer) -> Row:
    """Return the table row for a span, with its times and the versions that they depend on."""
    outcome, environment = span.outcome, measurer.environment
    problem = Problem.of(key.with_dim("fallback", None), span.m)
    versions = environment.versions_for(problem.op, outcome, measurer.kernel_versions(problem, outcome.config))
    rivals_us = {name: round(time, 3) for name, time in (outcome.rivals_us or {}).items()}
    origin = Origin(
        kind=environment.kind, m=span.m, card=environment.card, versions=versions, date=now(), rivals_us=rivals_us
    )
    time_us, baseline_us = (time and round(time, 3) for time in (outcome.time_us, outcome.baseline_us))
    return Row.of(key, span.bucket, outcome.config, time_us=time_us, baseline_us=baseline_us, origin=origin)
