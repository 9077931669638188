"""`tuner renew` and `tuner verify --renew`: storing today's times and versions in the rows that passed their check."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tuning_tables import Entry, Index, Row, Table, load_catalog
from tuning_tables.catalog import Tier
from tuning_tables.files import user_tables_dir
from tuning_tables.keys import ENGINES
from tuning_tables.rivals import engine_in, packages_of
from tuning_tables.store import merge_into, table_path

from ..measure import Measurer
from ..search.engine_rows import with_own_configs
from ..sweep.job_runner import row_of
from .repair import is_own_file
from .verify import Finding


def renew_rows(
    findings: Sequence[Finding], measurer: Measurer, file_for: Callable[[Entry], Path] | None = None
) -> dict[Path, int]:
    """Store the passing rows again, and return their count by file.

    Unless `file_for` names each table's file, shipped rows go to the user's table of that name, and rows that are not
    for this GPU to change are left alone.
    """
    environment = measurer.environment
    entries = () if file_for else load_catalog().entries
    index = Index(entries, environment.device, environment.limits, allow_replayed=True)
    renewed: dict[tuple[Path, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.spans and (path := file_for(finding.entry) if file_for else _destination(finding, index)):
            renewed[path, finding.entry.table.name].append(finding)
    for (path, name), group in renewed.items():
        spans = ((each.row, with_own_configs(each.row.key, each.spans, measurer)) for each in group)
        pairs = ((row_of(old.key, span, measurer), old) for old, pieces in spans for span in pieces)
        rows = [_with_absent_rivals(new, old, environment.versions) for new, old in pairs]
        merge_into(path, Table(name, environment.device, environment.limits).with_rows(rows))
    return {path: len(group) for (path, _), group in renewed.items()}


def _with_absent_rivals(new: Row, old: Row, versions: Mapping[str, str]) -> Row:
    """Return `new` with `old`'s margins over the kernels of any engine that is not installed, and so was not timed.

    Otherwise renewing a row in one engine's environment would stop the other engine from using it. A margin over
    another release than the one in `versions` is dropped.
    """
    if new.config != old.config or not new.time_us or not old.time_us:
        return new
    upgraded = {engine for engine in ENGINES if engine in versions and old.origin.changes({engine: versions[engine]})}
    absent = set(ENGINES) - {engine_in(name) for name in new.origin.rivals_us} - upgraded
    earlier = {name: time for name, time in old.origin.rivals_us.items() if engine_in(name) in absent}
    times = {name: round(time * new.time_us / old.time_us, 3) for name, time in earlier.items()}
    releases = {name: release for name, release in old.origin.versions.items() if name in packages_of(earlier)}
    kept = {"rivals_us": new.origin.rivals_us | times, "versions": releases | new.origin.versions}
    return replace(new, origin=new.origin.model_copy(update=kept))


def _destination(finding: Finding, index: Index) -> Path | None:
    """Return the file for a renewed row, or None if a newer date or a copy would change which table serves."""
    return None if _is_outranked(finding.row, index) else writable_path(finding.entry, index.device)


def writable_path(entry: Entry, device: str) -> Path | None:
    """Return the file that takes new measurements of a table's rows, or None if it is not for this GPU to change."""
    if is_own_file(entry, device):
        return Path(entry.location)
    copyable = entry.tier is Tier.SHIPPED and entry.table.device == device and not entry.table.opt_in
    return table_path(user_tables_dir(), device, entry.table.name) if copyable else None


def _is_outranked(row: Row, index: Index) -> bool:
    """Return whether dispatch can see this row, but prefers another somewhere in its range."""
    decisions = index.across(row.key, row.bucket)
    return any(each.row != row and row in (match.row for match in each.matches) for each in decisions)
