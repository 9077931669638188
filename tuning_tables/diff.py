"""What differs between two tables, with noise told apart from change."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from .buckets import Bucket
from .keys import WeightKey
from .rows import Row
from .table import Table

NOISE = 0.03
"""A speed-up that moves by less than this share between two races is within what repeating one race shows."""

Kind = Literal["added", "removed", "faster", "slower", "noise", "unmeasured"]


class Change(NamedTuple):
    """One range of M that two tables serve differently."""

    key: WeightKey
    bucket: Bucket
    kind: Kind
    """`unmeasured` is another config, with no times at one M to compare."""
    old: Row | None
    new: Row | None
    ratio: float | None = None
    """The new speed-up over the old. Each is against torch in its own race, which cancels the card's drift."""

    def to_json(self) -> dict[str, Any]:
        key = self.key
        old, new = (row and row.to_json() for row in (self.old, self.new))
        place = {"op": key.op, "m_min": self.bucket.m_min, "m": self.bucket.m, "n": key.n, "k": key.k, **dict(key.dims)}
        return place | {
            "batch_invariant": key.batch_invariant,
            "kind": self.kind,
            "ratio": self.ratio,
            "old": old,
            "new": new,
        }


def diff_tables(old: Table, new: Table, noise: float = NOISE) -> list[Change]:
    sides: dict[WeightKey, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for side, table in enumerate((old, new)):
        for row in _spelt_out(table):
            sides[row.key][side].append(row)
    changes = (_change(key, *piece, noise) for key in sorted(sides) for piece in _pieces(*sides[key]))
    return [change for change in changes if change]


def header_changes(old: Table, new: Table) -> list[str]:
    """What differs beside the rows, and changes where they serve or whether their times compare."""
    pairs = {"device": (old.device, new.device), "opt_in": (old.opt_in, new.opt_in)}
    return [f"{name} was {then}, and is {now}" for name, (then, now) in pairs.items() if then != now]


def _spelt_out(table: Table) -> Sequence[Row]:
    """Wildcard rows stand for each of the table's shapes, where no exact row comes first."""
    if not table.shapes:
        return table.rows
    copies = (replace(row, n=n, k=k) for row in table.rows if row.is_wildcard for n, k in dict.fromkeys(table.shapes))
    return replace(table, rows=tuple(copies)).with_rows(row for row in table.rows if not row.is_wildcard).rows


def _pieces(old: Sequence[Row], new: Sequence[Row]) -> Iterator[tuple[Bucket, Row | None, Row | None]]:
    rows = [*old, *new]
    starts = sorted({row.m_min for row in rows} | {row.m + 1 for row in rows if row.m is not None})
    old_starts, new_starts = ({row.m_min: row for row in side} for side in (old, new))
    before = after = None
    for start, end in pairwise([*starts, None]):
        assert start is not None
        before = old_starts.get(start, before if before and before.bucket.holds(start) else None)
        after = new_starts.get(start, after if after and after.bucket.holds(start) else None)
        yield Bucket(start, end and end - 1), before, after


def _change(key: WeightKey, bucket: Bucket, old: Row | None, new: Row | None, noise: float) -> Change | None:
    if old is None or new is None:
        return Change(key, bucket, "added" if new else "removed", old, new) if old or new else None
    if (old.config, old.time_us, old.baseline_us) == (new.config, new.time_us, new.baseline_us):
        return None
    if not (old.speedup and new.speedup and old.origin.m == new.origin.m):
        return None if old.config == new.config else Change(key, bucket, "unmeasured", old, new)
    ratio = new.speedup / old.speedup
    kind: Kind = "faster" if ratio > 1 + noise else "slower" if ratio < 1 / (1 + noise) else "noise"
    return Change(key, bucket, kind, old, new, ratio)
