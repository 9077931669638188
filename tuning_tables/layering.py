"""Users' rows over shipped rows: telling the two apart in a server's table, so that either can be upgraded alone.

A server's revision records its base, the shipped revision that it was made from. Wherever the two differ, a user has
added, replaced or withdrawn a row. Those ranges stay the user's under every later release.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from .diff import paired_rows
from .rows import Row
from .table import Ranges, Table


class _Edits(NamedTuple):
    """How users have changed a shipped table."""

    rows: list[Row]
    ranges: Ranges
    """The ranges of `rows`, and those of the shipped rows that were withdrawn."""


class Served(NamedTuple):
    """A table from a server."""

    table: Table
    base: Table | None = None
    """The shipped table that it was made from. That is the table itself if no user has changed it."""

    def users_rows(self) -> Table:
        """Return the table without the rows that it only took over from its base."""
        edits = self._edits()
        return replace(self.table, rows=tuple(edits.rows)) if edits else self.table

    def rebased(self, shipped: Table) -> Table | None:
        """Return another release's table with the users' changes on it, or None if they replaced the whole table."""
        if not (edits := self._edits_for(shipped)):
            return None
        extra = {**shipped.extra, **self.table.extra}
        return replace(shipped, extra=extra).without(edits.ranges).with_rows(edits.rows, self.table.foreign_rows)

    def beneath(self, shipped: Table) -> Table | None:
        """Return the rows of a host's shipped table that serve where the server's cannot, or None if there are none."""
        if not (edits := self._edits_for(shipped)):
            return None
        for key, bucket, ours, theirs in paired_rows(shipped.rows, self.table.rows):
            if ours and ours.is_like(theirs):
                edits.ranges[key].append(bucket)
        rest = shipped.without(edits.ranges)
        return rest if rest.rows else None

    def shared_ranges(self) -> int:
        """Return in how many ranges of M the table still has its base's row."""
        pairs = paired_rows(self.base.rows if self.base else (), self.table.rows)
        return sum(bool(old and old.is_like(new)) for *_, old, new in pairs)

    def _edits_for(self, shipped: Table) -> _Edits | None:
        """Return the users' changes that carry over to a shipped table, or None if their table stands alone."""
        return self._edits() if _reach(self.table) == _reach(self.base or shipped) else None

    def _edits(self) -> _Edits | None:
        """Return the users' changes, or None if they withdrew the table, or replaced it and kept no shipped row."""
        edits, keeps, drops = _Edits([], defaultdict(list)), False, False
        if self.table is self.base:
            return edits
        pairs = list(paired_rows(self.base.rows if self.base else (), self.table.rows))
        changed = {key for key, _, old, new in pairs if (old or new) and not (old and old.is_like(new))}
        for key, bucket, old, new in pairs:
            # Batch invariance needs all M of a weight from one sweep, so a user who changed some of them owns all.
            if old and old.is_like(new) and not (key.batch_invariant and key in changed):
                keeps = True
            elif old or new:
                edits.ranges[key].append(bucket)
                edits.rows.extend([new.with_bucket(bucket)] if new else [])
                drops |= bool(old and not new and not old.is_fallback)  # a merge drops fallback rows by itself
        is_empty = not (self.table.rows or self.table.foreign_rows)
        return None if is_empty or (drops and not keeps) else edits._replace(rows=_joined(edits.rows))


def _reach(table: Table) -> tuple[object, ...]:
    """Return the settings that say which hosts and weights a table serves."""
    return table.opt_in, set(table.shapes), table.limits.arch, table.limits.sm_count


def _joined(pieces: list[Row]) -> list[Row]:
    """Return sorted rows with the neighbouring pieces of one row joined again."""
    rows: list[Row] = []
    for piece in pieces:
        if rows and (rows[-1].key, rows[-1].m) == (piece.key, piece.m_min - 1) and piece.is_like(rows[-1]):
            piece = replace(piece, m_min=rows.pop().m_min)
        rows.append(piece)
    return rows
