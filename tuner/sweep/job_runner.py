"""One job on one measurer, from its studies to its rows."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count, groupby

from filelock import BaseFileLock, Timeout
from optuna.storages import BaseStorage

from tuning_tables import Config, Index, Op, Origin, Problem, Row, load_catalog
from tuning_tables.catalog import Entry
from tuning_tables.codec import RowReader

from .. import DEFAULT_TRIALS
from ..measure import Environment, Measurer
from ..measure.measurer import MeasureError
from ..measure.trials import trials_dir, write_trials
from ..search.bucket import Span, tune_bucket
from ..search.contest import Experience, Referee
from ..search.scope import Scope
from ..search.studies import Studies, now, open_studies, studies_lock
from .budget import Budget
from .jobs import Task


@dataclass(frozen=True)
class Settings:
    name: str
    scope: Scope
    trials: int = DEFAULT_TRIALS
    fresh: bool = False
    database: BaseStorage | None = None
    on_wait: Callable[[str], object] = lambda _: None
    """Is told when another sweep holds a weight's studies."""


@dataclass(frozen=True)
class Finished:
    task: Task
    rows: tuple[Row, ...] = ()
    resumed: bool = False
    fault: str | None = None


@dataclass
class Assignment:
    """A job in progress. All of it goes along when another measurer takes the job over."""

    left: deque[Task]
    experience: Experience
    begun: set[Op] = field(default_factory=set)
    """A fresh sweep has already dropped the earlier studies of these."""


def run_job(
    assignment: Assignment, measurer: Measurer, settings: Settings, budget: Budget
) -> Generator[Finished, None, None]:
    """Takes each task off the assignment as it finishes. Stops early once the budget is spent."""
    environment = measurer.environment
    for (op, n, k), tasks in groupby(tuple(assignment.left), key=lambda task: task[:3]):
        subject = f"{op}_{n}x{k}_{settings.scope.label}"
        with _turn(studies_lock(environment, subject), budget, f"{op} N={n} K={k}", settings) as ours:
            if not ours:
                return
            fresh = settings.fresh and op not in assignment.begun
            assignment.begun.add(op)
            studies = open_studies(environment, subject, settings.database, fresh=fresh)
            try:
                for task in tasks:
                    if budget.spent:
                        return
                    finished = _run_task(task, measurer, studies, settings, assignment.experience, budget.share())
                    assignment.left.popleft()
                    yield finished
            finally:
                if trials := list(studies.trials(op, n, k)):
                    file = f"{subject}_{studies.ledger.user_attrs['started']}.parquet"
                    write_trials(trials_dir(environment.device, settings.name) / file, trials, environment)


@contextmanager
def _turn(lock: BaseFileLock, budget: Budget, what: str, settings: Settings) -> Iterator[bool]:
    """Holds the lock, or gives False if the budget is spent first."""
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


def _run_task(
    task: Task,
    measurer: Measurer,
    studies: Studies,
    settings: Settings,
    experience: Experience,
    may_go_on: Callable[[], bool],
) -> Finished:
    entry = f"M={task.bucket} wanted={list(task.wanted)} trials={settings.trials}"
    if stored := studies.ledger.user_attrs.get(entry):
        read = (RowReader().read(row, number) for number, row in enumerate(stored, 1))
        return Finished(task, tuple(row for row in read if isinstance(row, Row)), resumed=True)
    referee = Referee(measurer, studies, settings.scope, experience, may_go_on)
    try:
        spans = tune_bucket(referee, task[:3], task.bucket, settings.trials, published_configs(task.top), task.wanted)
    except MeasureError as error:
        return Finished(task, fault=str(error))
    rows = tuple(_row(task, span, measurer.environment, settings.scope) for span in spans)
    if may_go_on():  # what a budget cut short is taken further next time
        studies.ledger.set_user_attr(entry, [row.to_json() for row in rows])
        studies.save()
    return Finished(task, rows)


def _row(task: Task, span: Span, environment: Environment, scope: Scope) -> Row:
    outcome = span.outcome
    versions = environment.versions_for(outcome.config.backend, task.op)
    rivals_us = {name: round(time, 3) for name, time in (outcome.rivals_us or {}).items()}
    origin = Origin(
        kind=environment.kind, m=span.m, card=environment.card, versions=versions, date=now(), rivals_us=rivals_us
    )
    time_us, baseline_us = (time and round(time, 3) for time in (outcome.time_us, outcome.baseline_us))
    op, n, k, _, _ = task
    return Row(op, *span.bucket, n, k, outcome.config, time_us, baseline_us, origin, scope.batch_invariant)


def published_configs(problem: Problem) -> list[Config]:
    """The config that MAX publishes for the problem, if there is one."""
    row = _published_index().lookup(problem.m, problem.n, problem.k, problem.op.removesuffix("_fast")).row
    return [row.config] if row else []


@cache
def _published_index() -> Index:
    tables = (entry.table for entry in load_catalog([]).entries if entry.table.name.startswith("max_llama_"))
    return Index([Entry(table, table.name, named=True) for table in tables], "h100-sxm")
