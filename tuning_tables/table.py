"""A table: the rows for one device under one name, and the rules that hold among them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self, TypeVar

from .buckets import Bucket
from .configs.engine_moe import engine_fault
from .devices import DeviceLimits
from .errors import InputError, TableError
from .fallback_rows import needs_fallback, stored_dims_fault
from .keys import WILDCARD, WeightKey
from .ops import MAX_DIMENSION
from .rows import MAX_TIME_US, MIN_TIME_US, ForeignRow, Row

FORMAT = 1
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")

_AnyRow = TypeVar("_AnyRow", Row, ForeignRow)
Ranges = dict[WeightKey | None, list[Bucket]]
"""Ranges of M, by key."""


def check_name(name: str) -> str:
    """Return `name` if it is safe as a file name and in a URL, and raise otherwise."""
    if not _NAME.fullmatch(name) or ".." in name:
        raise InputError(
            f"{name[:120]!r} is not a table name: use up to 100 letters, digits, '_', '-' and single dots, "
            "starting with a letter or digit"
        )
    return name


def name_from(text: str) -> str:
    """Return a valid table name made from any text, such as a model's or a file's name."""
    return "_".join(re.findall(r"[a-z0-9]+", text.lower()))[:100] or "table"


@dataclass(frozen=True)
class Table:
    """The rows for one device under one name."""

    name: str
    device: str
    limits: DeviceLimits
    rows: tuple[Row, ...] = ()
    shapes: tuple[tuple[int, int], ...] = ()
    """The (N, K) that wildcard rows apply to. With none listed, they apply to every weight."""
    opt_in: bool = False
    foreign_rows: tuple[ForeignRow, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Top-level fields from a later release, kept on rewrite."""

    def with_rows(self, rows: Iterable[Row], foreign_rows: Iterable[ForeignRow] = ()) -> Self:
        """Return this table with these rows added. They replace only the ranges of M that they cover.

        A range that no longer goes to cuBLASLt loses its fallback row.
        """
        new, foreign = tuple(rows), tuple(foreign_rows)
        cuts = ranges_of((*new, *foreign))
        has_fallbacks = {row.weight for row in self.rows if row.is_fallback}
        for row in new:
            if row.key in has_fallbacks and not needs_fallback(row.config):
                cuts[row.key.fallback].append(row.bucket)
        arriving = {row.identity for row in foreign if row.key is None}
        kept = (row for row in _trimmed(self.foreign_rows, cuts) if row.key or row.identity not in arriving)
        return replace(
            self,
            rows=tuple(sorted((*_trimmed(self.rows, cuts), *new), key=lambda row: (row.key, row.m_min))),
            foreign_rows=(*kept, *foreign),
        )

    def without(self, ranges: Ranges) -> Self:
        """Return this table with these ranges of M taken out of its rows."""
        return replace(self, rows=tuple(_trimmed(self.rows, ranges)))

    def merged_with(self, other: "Table") -> Self:
        """Return this table with the rows of `other` added, and the shapes that its wildcard rows are for."""
        table = replace(self.with_rows(other.rows, other.foreign_rows), extra={**self.extra, **other.extra})
        arriving = sum(row.is_wildcard for row in other.rows)
        if not arriving or set(other.shapes) == set(self.shapes):
            return table
        if sum(row.is_wildcard for row in table.rows) > arriving:
            raise TableError(f"{self.name} has wildcard rows for other shapes than the new ones; use another name")
        return replace(table, shapes=other.shapes)

    def only(self, ops: Collection[str]) -> Self:
        """Return this table with only the rows of these ops. With no ops, return it whole."""
        return replace(self, rows=tuple(row for row in self.rows if row.op in ops), foreign_rows=()) if ops else self

    def yielding_to(self, other: "Table") -> Self:
        """Return this table without the ranges of M that `other` has measured later."""
        theirs: dict[WeightKey, list[Row]] = defaultdict(list)
        for row in other.rows:
            theirs[row.key].append(row)

        def rest(row: Row) -> Iterator[Row]:
            overlapping = (each for each in theirs[row.key] if each.bucket.overlaps(row.bucket))
            later = [each.bucket for each in overlapping if each.origin.timestamp > row.origin.timestamp]
            return _trimmed([row], {row.key: later})

        return replace(self, rows=tuple(piece for row in self.rows for piece in rest(row)))

    def weights_of(self, row: Row) -> Sequence[tuple[int, int]]:
        """Return the (N, K) that a row serves. The list is empty for a wildcard row that serves every weight."""
        return self.shapes if row.is_wildcard else [(row.n, row.k)]

    def illegal_reason(self, row: Row) -> str | None:
        """Return why the row's config cannot run on this table's device, or None."""
        shape = (None, None) if row.is_wildcard else (row.n, row.k)
        return row.config.illegal_reason(row.op, self.limits, *shape)

    def check(self, numbers: Sequence[int] | None = None) -> None:
        """Raise TableError for the first row that is illegal or at odds with another.

        `numbers` are the rows' places in their file, for the message.
        """
        by_key: dict[WeightKey, list[tuple[int, Row]]] = defaultdict(list)
        verdicts: dict[tuple[object, ...], str | None] = {}
        for number, row in zip(numbers or range(1, len(self.rows) + 1), self.rows, strict=True):
            case = (id(row.config), row.key)
            if case not in verdicts:
                verdicts[case] = self.illegal_reason(row)
            if fault := range_fault(row) or verdicts[case]:
                raise TableError(f"row {number} ({row}): {fault}")
            by_key[row.key].append((number, row))
        for group in by_key.values():
            group.sort(key=lambda entry: entry[1].m_min)
            for (first, low), (second, high) in pairwise(group):
                if low.m is None or low.m >= high.m_min:
                    raise TableError(f"row {second} ({high}): it overlaps row {first} (M={low.bucket})")
                if low.batch_invariant and low.config.summation_order() != high.config.summation_order():
                    raise TableError(f"row {second} ({high}): it is batch-invariant but sums unlike row {first}")


def ranges_of(rows: Iterable[Row | ForeignRow]) -> Ranges:
    """Return the ranges of M that rows cover. A later release's row that has no key covers none."""
    ranges: Ranges = defaultdict(list)
    for row in rows:
        if (key := row.key) is not None:
            ranges[key].append(row.bucket)
    return ranges


def range_fault(row: Row) -> str | None:
    """Return what is wrong with a row's own fields, or None. A row that passes can be written and read again."""
    if row.m_min < 1 or min(row.n, row.k) < WILDCARD or max(row.m_min, row.m or 1, row.n, row.k) > MAX_DIMENSION:
        return f"m_min, m, n and k must be 1 to {MAX_DIMENSION}"
    if not all(time is None or MIN_TIME_US <= time <= MAX_TIME_US for time in (row.time_us, row.baseline_us)):
        return f"a time must be {MIN_TIME_US} to {MAX_TIME_US:.0e} µs, or null"
    if row.m is not None and row.m < row.m_min:
        return "m_min is above m"
    if (row.n == WILDCARD) != (row.k == WILDCARD) or 0 in (row.n, row.k):
        return "n and k must both be positive, or both be -1"
    if unknown := row.key.unknown_dims:
        return f"{unknown[0]} is not a dimension, or its value has the wrong type"
    if fault := stored_dims_fault(row.op, row.dims) or engine_fault(row.config, row.dims):
        return fault
    if row.is_fallback and needs_fallback(row.config):
        return "a fallback row must not need one release of cuBLASLt"
    if row.batch_invariant and row.config.summation_order() is None:
        return f"the {row.config.backend} backend cannot be batch-invariant"
    return None


def without_fallbacks(rows: Iterable[Row], stored: Iterable[Row]) -> list[Row]:
    """Return the cuBLASLt rows among `rows`, cut down to the ranges that no fallback row in `stored` covers."""
    covered: Ranges = defaultdict(list)
    for row in stored:
        if row.is_fallback:
            covered[row.weight].append(row.bucket)
    return list(_trimmed((row for row in rows if needs_fallback(row.config)), covered))


def _trimmed(rows: Iterable[_AnyRow], cuts: Ranges) -> Iterator[_AnyRow]:
    """Yield the rows with the ranges of M in `cuts` taken out of them."""
    for row in rows:
        if row.key not in cuts:
            yield row
            continue
        pieces = [row.bucket]
        for cut in cuts[row.key]:
            pieces = [rest for piece in pieces for rest in _outside(piece, cut)]
        yield from (row if piece == row.bucket else row.with_bucket(piece) for piece in pieces)


def _outside(bucket: Bucket, cut: Bucket) -> Iterator[Bucket]:
    """Yield the parts of `bucket` that lie outside `cut`."""
    if bucket.m_min < cut.m_min:
        yield Bucket(bucket.m_min, cut.m_min - 1 if bucket.holds(cut.m_min) else bucket.m)
    if cut.m is not None and (bucket.m is None or bucket.m > cut.m):
        yield Bucket(max(bucket.m_min, cut.m + 1), bucket.m)
