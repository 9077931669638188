"""A whole sweep, from its jobs to its table on disk."""

import os
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from tuning_tables import InputError, OriginKind, Problem, Row, Table, standard_bucket
from tuning_tables.files import user_tables_dir
from tuning_tables.keys import ENGINES, engine_of
from tuning_tables.store import merge_into, preview_merge, table_path

from ..measure.cases import tuning_of
from ..search.weight_search import kernel_of
from .budget import Budget
from .hardware import Hardware
from .job_runner import Finished, SweepSettings
from .jobs import Job
from .threads import compile_ahead, run_jobs

_NOT_RECORDED = (
    "there is no NVIDIA GPU here, and no recorded trials of these experts. "
    "--compile-only builds their kernels, and `tuner estimate` says what is tuned"
)
_ENGINE_HINT = "; --backend vllm_moe or sglang_moe tunes the engine's own"
_NO_ENGINE = (
    "Neither vLLM nor SGLang is installed, so experts race only the fallback. "
    "For rows that an engine's plugin uses, sweep in that engine's environment."
)


@dataclass
class Sweep:
    """One sweep. A task counts as finished once its rows are on disk, so a sweep that is killed keeps them."""

    jobs: Sequence[Job]
    hardware: Hardware
    settings: SweepSettings
    folder: Path
    file: Path | None = None
    """The table's file, where that is not its usual place in the folder."""
    finished: list[Finished] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def path(self) -> Path:
        return self.file or table_path(self.folder, self.hardware.environment.device, self.settings.name)

    @property
    def tasks(self) -> int:
        """The number of tasks in all jobs."""
        return sum(map(len, self.jobs))

    @property
    def table(self) -> Table:
        """A table of only the rows that this sweep has finished."""
        return self._table_of([row for each in self.finished for row in each.rows])

    def leave_out_optional(self) -> list[str]:
        """Drop the optional weights, such as MoE layers, that have no config to try here. Return notes for the user."""
        notes = []
        tops = {job: job[0].top for job in self.jobs if tuning_of(job[0].top.op).optional}
        for job, top in tops.items():
            if cause := self._obstacle(top):
                notes.append(f"{top.weight} cannot be tuned: {cause}")
                self.jobs = [each for each in self.jobs if each != job]
        if not self.jobs:
            raise InputError(notes[0])
        kept = any(job[0].top.op.family.takes("engine") for job in self.jobs)
        if kept and not self.hardware.replayed and self.hardware.environment.versions.keys().isdisjoint(ENGINES):
            notes.append(_NO_ENGINE)
        return notes

    def leave_out_unrecorded(self) -> list[str]:
        """With no GPU, drop the tasks that the recording cannot answer, unless that is all of them. Return a note."""
        if not self.hardware.replayed:
            return []
        recording = self.hardware.measurers[0]
        tops = [task.top for job in self.jobs for task in job]
        unknown = [top for top in tops if not (recording.knows(top) and self.settings.scope.pool(recording, top))]
        if len(unknown) in (0, len(tops)):
            return []
        dropped = set(unknown)
        self.jobs = [kept for job in self.jobs if (kept := tuple(task for task in job if task.top not in dropped))]
        return [f"{len(unknown)} of {len(tops)} buckets have no recording, such as {unknown[0]}; tune those on the GPU"]

    def _obstacle(self, top: Problem) -> str | None:
        """Return why an optional weight cannot be tuned here, or None."""
        measurer, engine = self.hardware.measurers[0], engine_of(top.dims)
        if not measurer.knows(top):
            return _NOT_RECORDED
        if engine and engine not in measurer.environment.versions:
            return f"{engine} is not installed here; sweep in its environment"
        if engine and not self.settings.scope.allows_torch:
            return "an engine's kernel goes with neither --batch-invariant nor --max-compatible"
        if self.settings.scope.of_weight(top.weight).pool(measurer, top):
            return None
        hint = _ENGINE_HINT if top.op.family.takes("engine") and not engine else ""
        return f"no backend of this sweep has a kernel for it here{hint}"

    def check(self) -> None:
        """Refuse now whatever would stop the sweep later."""
        nearest = next(folder for folder in self.path.absolute().parents if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{self.path} cannot be written: {nearest} is not a folder that you may write to")
        if self._stored.opt_in and not (self.file or self.hardware.emulated):
            raise InputError(
                f"{self.path} is opt-in, so new rows in it would not be used; choose another --out or --name"
            )
        if not self.hardware.replayed:
            return
        if self.folder.resolve() == user_tables_dir().resolve():
            raise InputError(f"replayed rows stay out of {self.folder}, which dispatch reads; choose another --out")
        if any(row.origin.kind is not OriginKind.REPLAYED for row in self._stored.rows):
            raise InputError(f"replayed rows would replace real ones in {self.path}; choose another --out or --name")
        recording, tops = self.hardware.measurers[0], [task.top for job in self.jobs for task in job]
        if unknown := [top for top in tops if not recording.knows(top)]:
            raise InputError(
                f"there is no NVIDIA GPU here, and no recording for {len(unknown)} of this sweep's {self.tasks} "
                f"problems, such as {unknown[0]}; run it on the GPU, or try --model llama-8b-fp8 alone"
            )
        if bare := next((top for top in tops if not self.settings.scope.pool(recording, top)), None):
            raise InputError(f"there is no NVIDIA GPU here, and no recorded trial of {bare} suits this sweep's options")

    def compile_ahead(self) -> None:
        """Start to compile the likeliest kernels now, for a caller that has other work to do before `run`."""
        compile_ahead(self.jobs, self.hardware.measurers, self.settings, Budget(None, self.tasks, 1))

    def run(self, seconds: float | None, on_finished: Callable[[Finished], object] = lambda _: None) -> None:
        """Tune every task within `seconds`, merging each batch of rows into the table's file."""
        start = time.monotonic()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            for batch in run_jobs(self.jobs, self.hardware.measurers, self.settings, self._kept_kernels(), seconds):
                for resumed in (True, False):  # another sweep may have bettered what an earlier one found
                    if rows := [row for each in batch if each.resumed == resumed for row in each.rows]:
                        merge_into(self.path, self._table_of(rows), keep_later=resumed)
                for finished in batch:
                    self.finished.append(finished)
                    on_finished(finished)
        finally:
            self.seconds = time.monotonic() - start

    @cached_property
    def _stored(self) -> Table:
        """The table on disk before this sweep."""
        return preview_merge(self.path, self._table_of(())).table

    def _kept_kernels(self) -> set[Hashable]:
        """Return the kernel keys of the stored rows that this sweep does not replace."""
        swept = {(task.weight, task.bucket) for job in self.jobs for task in job}
        return {
            kernel_of(row.config, row.problem, self.hardware.environment.limits)
            for row in self._stored.rows
            if not row.is_wildcard and (row.problem.weight, standard_bucket(row.m_min)) not in swept
        }

    def _table_of(self, rows: Sequence[Row]) -> Table:
        environment = self.hardware.environment
        table = Table(self.settings.name, environment.device, environment.limits)
        return replace(table.with_rows(rows), opt_in=self.hardware.emulated)
