"""Comparing two revisions of a table."""

from collections import Counter
from typing import NamedTuple

from tuning_tables import Table
from tuning_tables.diff import Change, diff_tables, header_changes, worst_first


class Comparison(NamedTuple):
    changes: list[Change]
    """The changed ranges of M, worst first."""
    counts: dict[str, int]
    """The number of changes of each kind, worst first."""
    settings: list[str]
    """Changes to the table's own settings."""


def compare(old: Table | None, new: Table) -> Comparison:
    """Return what replacing `old` with `new` changes. With no `old`, every row counts as added."""
    old = old or Table(new.name, new.device, new.limits, shapes=new.shapes, extra=new.extra)
    changes = worst_first(diff_tables(old, new))
    return Comparison(changes, Counter(str(change.kind) for change in changes), header_changes(old, new))
