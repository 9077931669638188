"""Where Optuna's studies are kept, so that a sweep that stopped can go on."""

import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import optuna
from filelock import BaseFileLock, FileLock
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import BaseJournalBackend

from tuning_tables import InputError, Problem, WeightKey
from tuning_tables.files import data_dir

from ..measure import Environment, Outcome
from ..measure.trials import Trial

optuna.logging.set_verbosity(optuna.logging.ERROR)


class _Journal(BaseJournalBackend):
    """Optuna's journal file for a single writer, flushed after each batch of trials.

    Optuna's own backend locks and syncs the file for every field of every trial, which takes longer than the GPU does.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._logs: list[dict[str, Any]] = []
        sound = 0
        if path.exists():
            for line in path.read_bytes().splitlines(keepends=True):
                try:
                    self._logs.append(json.loads(line if line.endswith(b"\n") else b""))
                except ValueError:  # torn by a kill
                    break
                sound += len(line)
        with path.open("ab") as file:
            file.truncate(sound)
        self._written = len(self._logs)

    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self._logs += logs

    def flush(self) -> None:
        with self._path.open("a") as file:
            file.write("".join(json.dumps(log, separators=(",", ":")) + "\n" for log in self._logs[self._written :]))
        self._written = len(self._logs)


class Studies:
    """The studies of one weight in one op: one for each M, and a ledger of finished buckets."""

    def __init__(self, storage: BaseStorage, prefix: str, journal: _Journal | None = None) -> None:
        self._storage, self._prefix, self._journal = storage, prefix, journal
        self.ledger = self._study("ledger")
        if "started" not in self.ledger.user_attrs:
            self.ledger.set_user_attr("started", datetime.now(UTC).strftime("%Y%m%dT%H%M%S%f"))

    def of(self, m: int, sampler: BaseSampler | None = None) -> optuna.Study:
        return self._study(f"M={m}", sampler)

    def save(self) -> None:
        if self._journal:
            self._journal.flush()

    def note_race(self, m: int, outcomes: Iterable[Outcome]) -> None:
        """Store the outcomes of a race that was not one of Optuna's trials."""
        study = self.of(m)
        race = {"date": now(), "outcomes": [outcome.to_json() for outcome in outcomes]}
        study.set_user_attr(f"race {len(study.user_attrs)}", race)
        self.save()

    def trials(self, weight: WeightKey) -> Iterator[Trial]:
        """Yield every stored outcome of the weight, from searches and from races."""
        for study in self._storage.get_all_studies():
            if study.study_name.startswith(start := f"{self._prefix}M="):
                problem = Problem.of(weight, int(study.study_name.removeprefix(start)))
                for trial in self.of(problem.m).get_trials(deepcopy=False):
                    if stored := trial.user_attrs.get("outcome"):
                        yield Trial(problem, trial.number, "search", Outcome.from_json(stored), stored["date"])
                for number, race in enumerate(study.user_attrs.values()):
                    for stored in race["outcomes"]:
                        yield Trial(problem, number, "race", Outcome.from_json(stored), race["date"])

    def _study(self, name: str, sampler: BaseSampler | None = None) -> optuna.Study:
        return optuna.create_study(
            storage=self._storage,
            sampler=sampler or optuna.samplers.RandomSampler(),
            study_name=self._prefix + name,
            direction="minimize",
            load_if_exists=True,
        )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def open_database(url: str) -> BaseStorage:
    """Return Optuna's storage for a database URL, where optuna-dashboard can read the studies."""
    if url.startswith(("postgres://", "postgresql://")):
        url = "postgresql+psycopg://" + url.partition("://")[2]
    try:
        return optuna.storages.RDBStorage(url)
    except ImportError as error:
        raise InputError(f"--storage needs a driver: pip install 'gemm-dispatch[postgres]' ({error})") from None
    except Exception as error:  # SQLAlchemy and each driver have families of their own
        raise InputError(f"--storage cannot be opened: {str(error).splitlines()[0]}") from None


def studies_lock(environment: Environment, study_key: str) -> BaseFileLock:
    """Return the lock to hold while these studies are open. `study_key` names the op, the weight and the scope."""
    path = _journal_path(environment, study_key)
    return FileLock(path.with_name(f".{path.name}.lock"))


def open_studies(
    environment: Environment, study_key: str, database: BaseStorage | None = None, *, fresh: bool = False
) -> Studies:
    """Return a weight's studies, from `database` or else from a journal file. `fresh` drops earlier ones."""
    prefix = f"{environment.device} {environment.fingerprint} {study_key} "
    if database:
        for name in optuna.get_all_study_names(database) if fresh else ():
            if name.startswith(prefix):
                optuna.delete_study(study_name=name, storage=database)
        return Studies(database, prefix)
    path = _journal_path(environment, study_key)
    if fresh:
        path.unlink(missing_ok=True)
    journal = _Journal(path)
    return Studies(JournalStorage(journal), prefix, journal)


def _journal_path(environment: Environment, study_key: str) -> Path:
    folder = data_dir() / "studies" / environment.device / environment.fingerprint
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{study_key}.log"
