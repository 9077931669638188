"""Checking, renewing and repairing rows behind a progress bar, for `verify` and `renew`."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from tuning_tables import Entry, Match, Problem

from ..measure import Measurer
from ..reports.renewal import renew_rows
from ..reports.repair import plan_repair, repair_groups, why_unmended
from ..reports.verify import Finding, verify_rows
from ..sweep import hardware
from . import sweep_report
from .output import note, print_grid, progress, say


@dataclass
class RowChecks:
    """One run over some rows, and what came of it."""

    file_for: Callable[[Entry], Path] | None = None
    """Returns the file for an entry's new rows. By default a server's rows and borrowed ones are not renewed."""
    deadline: float = math.inf
    """When to stop, by `time.monotonic`."""
    findings: list[Finding] = field(default_factory=list)
    renewed: Counter[str] = field(default_factory=Counter)
    """How many rows were renewed, by file."""
    fixed_in: list[str] = field(default_factory=list)
    mended: int = 0

    @property
    def failed(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict != "ok"]

    @property
    def unmended(self) -> int:
        return len(self.failed) - self.mended

    def check(self, cases: Sequence[tuple[Match, Problem]], measurer: Measurer, *, renew: bool) -> None:
        """Check the cases in order until the deadline. With `renew`, store each weight's rows that pass."""
        with progress("Checking", len(cases)) as advance:
            checked = verify_rows(cases, measurer, time_torch=renew)
            for _, of_weight in groupby(cases, lambda case: case[1].weight):
                first_new = len(self.findings)
                for _ in of_weight:
                    self.findings.append(next(checked))
                    advance()
                    if is_late := time.monotonic() >= self.deadline:
                        break
                if renew:  # weight by weight, so that a stop loses little
                    stored = renew_rows(self.findings[first_new:], measurer, self.file_for)
                    self.renewed.update({str(path): count for path, count in stored.items()})
                if is_late:
                    return

    def print_failed(self) -> None:
        if failed := self.failed:
            print_grid(("row", "verdict", "why"), ((each.row, each.verdict, each.message) for each in failed))

    def repair(self, device: str) -> None:
        """Tune the failed rows again, until the deadline. It opens the GPU itself, so close any other measurer."""
        for group in repair_groups(self.failed):
            if (seconds := self.deadline - time.monotonic()) <= 0:
                return
            with hardware.open_hardware(device) as opened:
                sweep = plan_repair(group, opened, self.file_for(group[0].entry) if self.file_for else None)
                sweep.check()
                sweep_report.run_sweep(sweep, seconds if math.isfinite(seconds) else None)
            if str(sweep.path) not in self.fixed_in:
                self.fixed_in.append(str(sweep.path))
            for finding in group:
                if reason := why_unmended(finding, sweep):
                    note(f"not mended: {finding.row}: {reason}")
                self.mended += not reason

    def print_changes(self) -> None:
        for path, count in self.renewed.items():
            say(f"{count} renewed, in {path}")
        if self.fixed_in:
            say(f"{self.mended} mended, in {' and '.join(self.fixed_in)}")
