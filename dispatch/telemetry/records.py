"""Counts of hits and misses. Each is logged when it is first seen."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from tuning_tables import Decision, Match, Row, TorchConfig
from tuning_tables.keys import dims_text
from tuning_tables.misses import Miss, ranked

from ..logs import log

MAX_DISTINCT_MISSES = 20_000


class Tally:
    """A call counter. It needs no lock, since the interpreter never switches threads in the middle of `count += 1`."""

    __slots__ = ("captured", "count", "on_first", "replayed", "saved_us")

    def __init__(self, saved_us: float = 0.0) -> None:
        self.count = 0
        self.replayed = 0
        """How many more calls the replays of CUDA graphs have made, when the totals were last taken."""
        self.saved_us = saved_us
        """The GPU time that each call saves."""
        self.captured = 0
        """How many of the calls came during CUDA graph capture. It is kept only while misses are reported."""
        self.on_first: Callable[[], object] | None = None
        """A callback that the first caller removes and runs, after it has counted its call."""


class GraphCalls:
    """The calls that one CUDA graph holds, and how often it has run."""

    __slots__ = ("added", "before", "calls", "graph", "replays")

    def __init__(self, graph: object = None) -> None:
        self.graph: Callable[[], object] = weakref.ref(graph) if graph else lambda: None
        self.before: dict[Tally, int] | None = None
        """During the capture, each tally's count at its start."""
        self.calls: list[tuple[Tally, int]] = []
        self.replays = 0
        self.added = 0
        """How many of the replays are in the tallies."""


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
    """Counts since the process began, or since some earlier totals. Each replay of a CUDA graph counts."""

    hits: Counter[tuple[str, str]]
    """The number of hits, by device and op."""
    misses: dict[tuple[object, ...], Miss]
    saved: Counter[tuple[str, str]]
    """The GPU seconds that the hits saved, by device and op."""
    captured: int = 0
    """How many of the hits and misses came during CUDA graph capture."""

    def since(self, earlier: "Totals") -> "Totals":
        """Return the counts that were added after `earlier`."""
        before = {key: miss.count for key, miss in earlier.misses.items()}
        grown = ((key, miss, miss.count - before.get(key, 0)) for key, miss in self.misses.items())
        new = {key: miss.model_copy(update={"count": count}) for key, miss, count in grown if count > 0}
        return Totals(self.hits - earlier.hits, new, self.saved - earlier.saved, self.captured - earlier.captured)


class Records:
    """The tallies of every row that has been used, and of every distinct miss."""

    def __init__(self, on_new_miss: Callable[[Iterable[Miss]], None]) -> None:
        self._hits: dict[tuple[object, ...], tuple[RowUse, Tally]] = {}
        self._misses: dict[tuple[object, ...], tuple[Miss, Tally]] = {}
        self._overflow = Tally()
        self._graphs: list[GraphCalls] = []
        self._on_new_miss = on_new_miss
        self._lock = threading.Lock()
        self.dropped = 0

    def hit(self, device: str, match: Match, decision: Decision, gain: Callable[[], float | None]) -> Tally:
        """Return the tally for a row's hits, and log the row's first use. `gain` gives its speed-up here."""
        row, entry = match
        key = (device, entry.table.name, row.key, row.bucket, row.config)
        with self._lock:
            if key not in self._hits:
                saved_us = (row.time_us or 0) * max(0, (gain() or 1) - 1)
                self._hits[key] = RowUse(device, entry.table.name, row, 0), Tally(saved_us)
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
            tally.on_first = lambda: self._on_new_miss(_counted(miss, tally, tally.replayed))
        cure = f"tune it with: {miss.cure}" if miss.cure else "no row can cover it"
        dims = dims_text(miss.weight.dims)
        log.info("miss: %s M=%s N=%s K=%s%s: %s; %s", miss.op, miss.m, miss.n, miss.k, dims, miss.reason, cure)
        return tally

    def begin_capture(self, graph: object) -> GraphCalls:
        """Start to note the calls of a CUDA graph, which are all that are counted until `end_capture`."""
        calls = GraphCalls(graph)
        with self._lock:
            calls.before = {tally: tally.count for tally in self._tallies()}
        return calls

    def end_capture(self, graph: GraphCalls) -> None:
        if (before := graph.before) is None:
            return
        with self._lock:
            grown = ((tally, tally.count - before.get(tally, 0)) for tally in self._tallies())
            graph.calls, graph.before = [(tally, calls) for tally, calls in grown if calls > 0], None
            if graph.calls:
                self._graphs.append(graph)

    def totals(self) -> Totals:
        with self._lock:
            self._add_replays()
            hits, misses = list(self._hits.values()), list(self._misses.values())
        by_op: Counter[tuple[str, str]] = Counter()
        saved: Counter[tuple[str, str]] = Counter()
        for use, tally in hits:
            by_op[use.device, use.row.op] += (calls := tally.count + tally.replayed)
            saved.update({(use.device, use.row.op): calls * tally.saved_us / 1e6})
        split = {part.key: part for miss, tally in misses for part in _counted(miss, tally, tally.replayed)}
        return Totals(by_op, split, saved, sum(tally.captured for _, tally in (*hits, *misses)))

    def _tallies(self) -> Iterator[Tally]:
        return (tally for _, tally in chain(self._hits.values(), self._misses.values()))

    def _add_replays(self) -> None:
        """Add each graph's new replays to the tallies of its calls, and forget the graphs that are gone."""
        graphs, self._graphs = self._graphs, [each for each in self._graphs if each.graph() is not None]
        for graph in graphs:
            if new := graph.replays - graph.added:
                graph.added += new
                for tally, calls in graph.calls:
                    tally.replayed += new * calls

    def stats(self) -> Stats:
        with self._lock:
            uses = [use._replace(calls=tally.count) for use, tally in self._hits.values() if tally.count]
            missed = list(self._misses.values())
        misses = ranked(part for miss, tally in missed for part in _counted(miss, tally, 0))
        return Stats(
            hits=sum(use.calls for use in uses),
            misses=sum(miss.count for miss in misses) + self._overflow.count,
            torch_hits=sum(use.calls for use in uses if isinstance(use.row.config, TorchConfig)),
            by_row=tuple(sorted(uses, key=lambda use: -use.calls)),
            by_miss=tuple(misses),
            dropped=self.dropped + self._overflow.count,
        )


def _counted(miss: Miss, tally: Tally, replayed: int) -> Iterator[Miss]:
    """Yield a miss with its count of calls during graph capture, and with that of its other and `replayed` calls."""
    for captured, count in ((True, tally.captured), (False, tally.count - tally.captured + replayed)):
        if count > 0:
            yield miss.model_copy(update={"count": count, "captured": captured})
