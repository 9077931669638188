"""`tuner verify --fix`: tuning failed rows again, and saying whether the new rows replace them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tuning_tables import Entry, WeightKey
from tuning_tables.catalog import Tier, is_url
from tuning_tables.files import user_tables_dir

from ..search.scope import Scope
from ..sweep.hardware import Hardware, choose_backends
from ..sweep.job_runner import SweepSettings
from ..sweep.jobs import Task
from ..sweep.sweep import Sweep
from .verify import Finding


def repair_groups(failed: Sequence[Finding]) -> list[list[Finding]]:
    """Group failed rows by the sweep that repairs them. Fallback rows go apart, since they overlap other rows."""
    groups: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
    for finding in failed:
        groups[id(finding.entry), finding.row.batch_invariant, finding.row.is_fallback].append(finding)
    return list(groups.values())


def plan_repair(group: Sequence[Finding], hardware: Hardware, file: Path | None = None) -> Sweep:
    """Return the sweep for one group. With no `file`, it writes to the table's own, or else to the user's folder."""
    entry, environment = group[0].entry, hardware.environment
    jobs: dict[WeightKey, list[Task]] = defaultdict(list)
    for finding in group:
        jobs[finding.problem.weight].append(Task(finding.problem.weight, finding.row.bucket))
    scope = Scope(choose_backends((), environment.limits), group[0].row.batch_invariant)
    file = file or (Path(entry.location) if is_own_file(entry, environment.device) else None)
    settings = SweepSettings(entry.table.name, scope, fresh=True)
    return Sweep([tuple(job) for job in jobs.values()], hardware, settings, user_tables_dir(), file)


def why_unmended(finding: Finding, sweep: Sweep) -> str | None:
    """Return why the failed row may still be used after its sweep, or None if it was replaced."""
    row, entry = finding.row, finding.entry
    task = Task(finding.problem.weight, row.bucket)
    done = next((each for each in sweep.finished if each.task == task), None)
    if done is None or not done.rows:
        return (done and done.fault) or "it was not tuned"
    if row.is_wildcard and not entry.table.shapes:
        return f"it is still used for every other N and K; remove it from {entry.location}"
    if is_url(entry.location) and not sweep.file and entry.table.device == sweep.hardware.environment.device:
        return f"the server's row comes first until you run `tuner push {sweep.path}`"
    return None


def is_own_file(entry: Entry, device: str) -> bool:
    """Return whether the table is a local file of the user's, for this device."""
    return entry.tier is not Tier.SHIPPED and not is_url(entry.location) and entry.table.device == device
