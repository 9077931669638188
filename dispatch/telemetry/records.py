"""Counts of hits and misses. Each is logged when it is first seen."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tuning_tables import Decision, Match, Row, TorchConfig
from tuning_tables.keys import dims_text
from tuning_tables.misses import Miss, ranked

from ..logs import log

MAX_DISTINCT_MISSES = 20_000


class Tally:
    """A call counter. It needs no lock, since the interpreter never switches threads in the middle of `count += 1`."""

    __slots__ = ("captured", "count", "on_first")

    def __init__(self) -> None:
        self.count = 0
        self.captured = 0
        """How many of the calls came during CUDA graph capture. It is kept only while misses are reported."""
        self.on_first: Callable[[], object] | None = None
        """A callback that the first caller removes and runs, after it has counted its call."""


class RowUse(NamedTuple):
    """How many calls one row has served."""

    device: str
    table: str
    row: Row
    calls: int


@dataclass(frozen=True)
class Stats:
    """This process's hits and misses. A call in a CUDA graph counts once, at capture, and not at each replay."""

    hits: int = 0
    misses: int = 0
    torch_hits: int = 0
    """The hits whose row says that torch's own call is fastest."""
    by_row: tuple[RowUse, ...] = ()
    """The rows that were used, most used first."""
    by_miss: tuple[Miss, ...] = ()
    """The misses, by weight and standard bucket of M, costliest first."""
    dropped: int = 0
    """Misses that a limit kept out of `by_miss`, the miss file or the reports to a server."""


class Totals(NamedTuple):
    """Counts since the process began, or since some earlier totals."""

    hits: Counter[tuple[str, str]]
    """The number of hits, by device and op."""
    misses: dict[tuple[object, ...], Miss]
    captured: int = 0
    """How many of the hits and misses came during CUDA graph capture."""

    def since(self, earlier: "Totals") -> "Totals":
        """Return the counts that were added after `earlier`."""
        before = {key: miss.count for key, miss in earlier.misses.items()}
        grown = ((key, miss, miss.count - before.get(key, 0)) for key, miss in self.misses.items())
        new = {key: miss.model_copy(update={"count": count}) for key, miss, count in grown if count > 0}
        return Totals(self.hits - earlier.hits, new, self.captured - earlier.captured)


class Records:
    """The tallies of every row that has been used, and of every distinct miss."""

    def __init__(self, on_new_miss: Callable[[Iterable[Miss]], None]) -> None:
        self._hits: dict[tuple[object, ...], tuple[RowUse, Tally]] = {}
        self._misses: dict[tuple[object, ...], tuple[Miss, Tally]] = {}
        self._overflow = Tally()
        self._on_new_miss = on_new_miss
        self._lock = threading.Lock()
        self.dropped = 0

    def hit(self, device: str, match: Match, decision: Decision) -> Tally:
        """Return the tally for a row's hits, and log the row's first use."""
        row, entry = match
        key = (device, entry.table.name, row.key, row.bucket, row.config)
        with self._lock:
            if key not in self._hits:
                self._hits[key] = RowUse(device, entry.table.name, row, 0), Tally()
                reason = decision.reason if row is decision.row else f"{entry.table.name} covers {row}"
                log.info("hit: %s, with %s", reason, row.config.summary())
            return self._hits[key][1]

    def miss(self, miss: Miss) -> Tally:
        """Return the tally for a miss, and log its first occurrence."""
        with self._lock:
            if miss.key in self._misses:
                first, tally = self._misses[miss.key]
                self._misses[miss.key] = first.widened(miss), tally
                return tally
            if len(self._misses) >= MAX_DISTINCT_MISSES:
                return self._overflow
            _, tally = self._misses[miss.key] = miss, Tally()
            tally.on_first = lambda: self._on_new_miss(_counted(miss, tally))
        cure = f"tune it with: {miss.cure}" if miss.cure else "no row can cover it"
        dims = dims_text(miss.weight.dims)
        log.info("miss: %s M=%s N=%s K=%s%s: %s; %s", miss.op, miss.m, miss.n, miss.k, dims, miss.reason, cure)
        return tally

    def totals(self) -> Totals:
        with self._lock:
            hits, misses = list(self._hits.values()), list(self._misses.values())
        by_op: Counter[tuple[str, str]] = Counter()
        for use, tally in hits:
            by_op[use.device, use.row.op] += tally.count
        split = (part for miss, tally in misses for part in _counted(miss, tally))
        return Totals(by_op, {miss.key: miss for miss in split}, sum(tally.captured for _, tally in (*hits, *misses)))

    def stats(self) -> Stats:
        with self._lock:
            uses = [use._replace(calls=tally.count) for use, tally in self._hits.values() if tally.count]
        misses = ranked(self.totals().misses.values())
        return Stats(
            hits=sum(use.calls for use in uses),
            misses=sum(miss.count for miss in misses) + self._overflow.count,
            torch_hits=sum(use.calls for use in uses if isinstance(use.row.config, TorchConfig)),
            by_row=tuple(sorted(uses, key=lambda use: -use.calls)),
            by_miss=tuple(misses),
            dropped=self.dropped + self._overflow.count,
        )


def _counted(miss: Miss, tally: Tally) -> Iterator[Miss]:
    """Yield a miss with its count of calls during graph capture, and with its count of other calls."""
    for captured, count in ((True, tally.captured), (False, tally.count - tally.captured)):
        if count > 0:
            yield miss.model_copy(update={"count": count, "captured": captured})
