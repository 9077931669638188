"""A whole sweep, from its jobs to its table on disk."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuning_tables import InputError, OriginKind, Row, Table, merge_table, read_table
from tuning_tables.files import user_tables_dir
from tuning_tables.store import table_path

from .job_runner import Finished, Settings
from .jobs import Job
from .runner import run_jobs
from .venue import Venue


@dataclass
class Campaign:
    """A task counts as finished once its rows are in the table on disk, so a sweep that is killed keeps them."""

    jobs: Sequence[Job]
    venue: Venue
    settings: Settings
    folder: Path
    finished: list[Finished] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def path(self) -> Path:
        return table_path(self.folder, self.venue.environment.device, self.settings.name)

    @property
    def tasks(self) -> int:
        return sum(map(len, self.jobs))

    @property
    def table(self) -> Table:
        """With only this sweep's rows."""
        return self._table_of([row for each in self.finished for row in each.rows])

    def check(self) -> None:
        """Refuse now whatever would stop the sweep later."""
        stored = read_table(self.path) if self.path.exists() else None
        if not self.venue.replayed:
            return
        if self.folder.resolve() == user_tables_dir().resolve():
            raise InputError(f"replayed rows stay out of {self.folder}, which dispatch reads; choose another --out")
        if stored and any(row.origin.kind is not OriginKind.REPLAYED for row in stored.rows):
            raise InputError(f"replayed rows would replace real ones in {self.path}; choose another --out or --name")
        recording = self.venue.measurers[0]
        if unknown := [task.top for job in self.jobs for task in job if not recording.knows(task.top)]:
            raise InputError(
                f"there is no NVIDIA card here, and no recording for {len(unknown)} of this sweep's {self.tasks} "
                f"problems, such as {unknown[0]}; try --model llama-8b-fp8"
            )

    def run(self, seconds: float | None, on_finished: Callable[[Finished], object] = lambda _: None) -> None:
        start = time.monotonic()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            for batch in run_jobs(self.jobs, self.venue.measurers, self.settings, seconds):
                if rows := [row for finished in batch for row in finished.rows]:
                    merge_table(self._table_of(rows), self.folder)
                for finished in batch:
                    self.finished.append(finished)
                    on_finished(finished)
        finally:
            self.seconds = time.monotonic() - start

    def _table_of(self, rows: Sequence[Row]) -> Table:
        environment = self.venue.environment
        table = Table(self.settings.name, environment.device, environment.limits)
        return replace(table.with_rows(rows), opt_in=self.venue.emulated)
