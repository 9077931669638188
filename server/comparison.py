"""What putting one revision of a table in place of another changes."""

from collections import Counter
from typing import NamedTuple

from tuning_tables import Table
from tuning_tables.diff import Change, diff_tables, header_changes, worst_first


class Comparison(NamedTuple):
    changes: list[Change]
    """Worst first."""
    counts: dict[str, int]
    """By kind, in the same order."""
    settings: list[str]
    """Changes to the table's own settings."""


def compare(old: Table | None, new: Table) -> Comparison:
    """With no `old`, every row is added."""
    old = old or Table(new.name, new.device, new.limits, shapes=new.shapes, extra=new.extra)
    changes = worst_first(diff_tables(old, new))
    return Comparison(changes, Counter(str(change.kind) for change in changes), header_changes(old, new))
