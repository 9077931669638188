"""What differs between two tables, with noise told apart from change."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args

from .buckets import Bucket
from .configs import Config
from .keys import WeightKey
from .rows import OriginKind, Row
from .table import Table

NOISE = 0.03
"""A speed-up that moves by less than this share between two races is within what repeating one race shows."""

Kind = Literal["slower", "removed", "unmeasured", "added", "faster", "retimed", "noise"]
"""The kinds of change, worst first."""


class Change(NamedTuple):
    """One range of M that two tables serve differently."""

    key: WeightKey
    bucket: Bucket
    kind: Kind
    """`unmeasured` is another config with no times at one M to compare. `retimed` changes only the engines' times."""
    old: Row | None
    new: Row | None
    ratio: float | None = None
    """The new speed-up over the old. Each is against the baseline in its own race, which cancels clock drift."""

    def configs(self) -> tuple[str | None, str | None]:
        return config_summaries(self.old, self.new)

    def to_json(self) -> dict[str, Any]:
        old, new = (row and row.to_json() for row in (self.old, self.new))
        return place_json(self.key, self.bucket) | {"kind": self.kind, "ratio": self.ratio, "old": old, "new": new}


class Comparison(NamedTuple):
    """Everything that differs between two tables."""

    changes: list[Change]
    """The changed ranges of M, with the largest regressions first."""
    counts: dict[str, int]
    """The number of changes of each kind, worst first."""
    settings: list[str]
    """Changes to the table's own settings."""


def compare(old: Table | None, new: Table, noise: float = NOISE) -> Comparison:
    """Return what replacing `old` with `new` changes. With no `old`, every row counts as added."""
    old = old or Table(new.name, new.device, new.limits, shapes=new.shapes, extra=new.extra)
    kinds = get_args(Kind)
    changes = sorted(diff_tables(old, new, noise), key=lambda change: (kinds.index(change.kind), change.ratio or 0))
    return Comparison(changes, Counter(change.kind for change in changes), header_changes(old, new))


def diff_tables(old: Table, new: Table, noise: float = NOISE) -> list[Change]:
    """Return each range of M in which two tables' stored rows differ."""
    changes = (_change(*piece, noise) for piece in paired_rows(spelt_out(old), spelt_out(new)))
    return [change for change in changes if change]


def paired_rows(old: Iterable[Row], new: Iterable[Row]) -> Iterator[tuple[WeightKey, Bucket, Row | None, Row | None]]:
    """Yield each key and range of M in which neither side's row changes, with the old and the new row."""
    sides: dict[WeightKey, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for side, rows in enumerate((old, new)):
        for row in rows:
            sides[row.key][side].append(row)
    return ((key, *piece) for key in sorted(sides) for piece in _pieces(*sides[key]))


def place_json(key: WeightKey, bucket: Bucket) -> dict[str, Any]:
    """Return a key and a range of M as the fields of a listed change."""
    place = {"op": key.op, "m_min": bucket.m_min, "m": bucket.m, "n": key.n, "k": key.k, **dict(key.dims)}
    return place | {"batch_invariant": key.batch_invariant}


def config_summaries(old_row: Row | None, new_row: Row | None) -> tuple[str | None, str | None]:
    """Return summaries of two rows' configs, each with the differing fields that a summary omits."""
    old, new = (row.config if row else None for row in (old_row, new_row))
    hidden = _hidden_differences(old, new) if old and new and type(old) is type(new) else []
    before, after = (
        ", ".join([config.summary(), *(f"{name}={getattr(config, name)}" for name in hidden)]) if config else None
        for config in (old, new)
    )
    return before, after


def header_changes(old: Table, new: Table) -> list[str]:
    """Describe the differences outside the rows that change where rows serve, or whether their times compare."""
    before, after = _settings(old), _settings(new)
    names = [name for name in before | after if old.device == new.device or not name.startswith("limits.")]
    changed = [(name, before.get(name), after.get(name)) for name in names if before.get(name) != after.get(name)]
    lines = [f"{name[:60]} was {then!s:.200}, and is {now!s:.200}" for name, then, now in changed]
    earlier, later = ({json.dumps(row.stored, sort_keys=True) for row in side.foreign_rows} for side in (old, new))
    if earlier != later:
        lines.append(f"rows from a later release differ: {len(earlier - later)} go, and {len(later - earlier)} come")
    return lines


def _hidden_differences(old: Config, new: Config) -> list[str]:
    """Return the fields in which two configs differ without their summaries showing it."""
    differing = {name: value for name, value in new if getattr(old, name) != value}
    return [name for name in differing if old.model_copy(update={name: differing[name]}).summary() == old.summary()]


def _settings(table: Table) -> dict[str, object]:
    return {
        **table.extra,
        "device": table.device,
        "opt_in": table.opt_in,
        "list of shapes": ", ".join(f"{n}x{k}" for n, k in sorted(set(table.shapes))) or "empty",
        "count of replayed rows": sum(row.origin.kind is OriginKind.REPLAYED for row in table.rows),
        **{f"limits.{name}": value for name, value in table.limits},
    }


def spelt_out(table: Table) -> Sequence[Row]:
    """Return a table's rows with each wildcard row copied for the table's shapes, except under an exact row."""
    if not table.shapes:
        return table.rows
    copies = (replace(row, n=n, k=k) for row in table.rows if row.is_wildcard for n, k in dict.fromkeys(table.shapes))
    return replace(table, rows=tuple(copies)).with_rows(row for row in table.rows if not row.is_wildcard).rows


def _pieces(old: Sequence[Row], new: Sequence[Row]) -> Iterator[tuple[Bucket, Row | None, Row | None]]:
    """Yield each range of M in which neither side's row changes, with the old and the new row."""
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
        return None if old.origin.rivals_us == new.origin.rivals_us else Change(key, bucket, "retimed", old, new)
    if not (old.speedup and new.speedup and old.origin.m == new.origin.m):
        return None if old.config == new.config else Change(key, bucket, "unmeasured", old, new)
    ratio = new.speedup / old.speedup
    kind: Kind = "faster" if ratio > 1 + noise else "slower" if ratio < 1 / (1 + noise) else "noise"
    return Change(key, bucket, kind, old, new, ratio)
