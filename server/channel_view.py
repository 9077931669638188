"""One channel's tables in memory, ready for lookups."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tuning_tables import KNOWN_LIMITS, Decision, DeviceLimits, Entry, Index, Match, Table, device_slug
from tuning_tables.catalog import Tier
from tuning_tables.devices import DEFAULT_DEVICE
from tuning_tables.fallback_rows import versions_with
from tuning_tables.keys import WeightKey
from tuning_tables.misses import Miss
from tuning_tables.policy import covers
from tuning_tables.review import Side

from .errors import RefusalError
from .loaded_tables import LoadedTables
from .schemas import RevisionInfo

_MAX_INDEXES = 64
_MAX_ANSWERS = 100_000


@dataclass
class _Derived:
    """A view's caches. They are filled on first use, and dropped when the channel moves."""

    listing: list[RevisionInfo] | None = None
    limits: dict[str, DeviceLimits] | None = None
    indexes: dict[tuple[str | None, ...], Index] = field(default_factory=dict)
    named: dict[str, Index] = field(default_factory=dict)
    answers: dict[int, tuple[Decision, bytes]] = field(default_factory=dict)
    cured: dict[int, tuple[Miss, bool]] = field(default_factory=dict)


TableId = tuple[str, str]
"""A table's device and name."""


class Layer(NamedTuple):
    """A table that is not a channel's revision, with its rows by weight."""

    entry: Entry
    matches: dict[WeightKey, list[Match]]

    @classmethod
    def of(cls, table: Table, tier: Tier) -> "Layer":
        layer = cls(Entry(table, "server", tier, checked=True), {})
        for row in table.rows:
            layer.matches.setdefault(row.key, []).append(Match(row, layer.entry))
        return layer


class _Matches(Mapping[WeightKey, Sequence[Match]]):
    """The rows of the revisions which one channel points at, and of further `layers`, by weight."""

    def __init__(
        self,
        loaded: LoadedTables,
        heads: Mapping[TableId, RevisionInfo],
        layers: Sequence[Layer],
        left_out: TableId | None = None,
    ) -> None:
        self._loaded, self._heads, self._layers, self._left_out = loaded, heads, layers, left_out

    def __getitem__(self, key: WeightKey) -> list[Match]:
        chosen = [match for layer in self._layers for match in layer.matches.get(key, ())]
        for digest, entry, rows in self._loaded.rows_of(key):
            table = entry.table.device, entry.table.name
            if table != self._left_out and (head := self._heads.get(table)) and head.digest == digest:
                chosen += [Match(row, entry) for row in rows]
        return sorted(chosen, key=lambda match: match.entry.table.device)  # as a host has them, to settle ties

    def __iter__(self) -> Iterator[WeightKey]:
        return iter({*self._loaded.by_weight, *(key for layer in self._layers for key in layer.matches)})

    def __len__(self) -> int:
        return len(self._loaded.by_weight) + sum(len(layer.matches) for layer in self._layers)


class ChannelView:
    """One channel's tables, over this release's shipped rows, as a host of this release has them.

    One thread moves it to new revisions while others read, at no cost for unchanged tables.
    """

    def __init__(self, loaded: LoadedTables, allow_replayed: bool) -> None:
        self.heads: dict[TableId, RevisionInfo] = {}
        """The channel's revisions, by device and name. One that could not be loaded is listed but answers no lookup."""
        self._loaded, self._allow_replayed = loaded, allow_replayed
        self._beneath: dict[TableId, Layer] = {}
        self.move({}, {})

    def move(self, heads: Mapping[TableId, RevisionInfo], beneath: Mapping[TableId, Table | None]) -> None:
        """Take new revisions, and the shipped rows that now lie beneath some tables."""
        kept = {table: layer for table, layer in self._beneath.items() if table not in beneath}
        self._beneath = kept | {table: Layer.of(rows, Tier.SHIPPED) for table, rows in beneath.items() if rows}
        self.heads.update(heads)
        self._whole = self._index_of(list(self._beneath.values()))
        self._derived = _Derived()

    def side(self, device: str, name: str, table: Table | None, beneath: Table | None) -> Side:
        """Return the channel as it would be with another version of one table, or without it, for a review."""
        own = [Layer.of(each, tier) for each, tier in ((table, Tier.CONFIGURED), (beneath, Tier.SHIPPED)) if each]
        others = [layer for each, layer in self._beneath.items() if each != (device, name)]
        limits = KNOWN_LIMITS.get(device) or (table.limits if table else self.limits(device))
        index = self._index_of([*own, *others], (device, name)).for_device(device, limits)
        return Side(index, [layer.entry.table for layer in own])

    def _index_of(self, layers: Sequence[Layer], left_out: TableId | None = None) -> Index:
        matches = _Matches(self._loaded, self.heads, layers, left_out)
        return Index((), DEFAULT_DEVICE, allow_replayed=self._allow_replayed, arranged=matches)

    @property
    def listing(self) -> list[RevisionInfo]:
        """The channel's revisions, sorted by device and name."""
        if (derived := self._derived).listing is None:
            derived.listing = [self.heads[table] for table in sorted(self.heads)]
        return derived.listing

    @property
    def entries(self) -> list[Entry]:
        own = [Entry(table, "server") for table in map(self.table, self.listing) if table]
        return own + [layer.entry for layer in self._beneath.values()]

    def table(self, info: RevisionInfo) -> Table | None:
        return self._loaded.table(info.digest)

    def limits(self, device: str) -> DeviceLimits | None:
        """Return a device's limits. For a device that this release does not know, they come from its first table."""
        if device in KNOWN_LIMITS:
            return KNOWN_LIMITS[device]
        if (derived := self._derived).limits is None:
            derived.limits = {entry.table.device: entry.table.limits for entry in reversed(self.entries)}
        return derived.limits.get(device)

    def index(
        self, device: str, table: str | None = None, cublaslt: str | None = None, engine: str | None = None
    ) -> Index:
        """Return the index of a host with this cuBLASLt release and engine. With no release, cuBLASLt rows all run."""
        indexes = self._derived.indexes
        if (index := indexes.get((device, table, cublaslt, engine))) is None:
            if len(indexes) >= _MAX_INDEXES:
                indexes.clear()
            key = (device_slug(device), table, cublaslt, engine)
            index = indexes[device, table, cublaslt, engine] = indexes[key] = indexes.get(key) or self._new_index(*key)
        return index

    def answer(self, decision: Decision) -> bytes:
        """Return a decision as JSON. An index returns one decision for all M of a row, so most answers are cached."""
        answers = self._derived.answers
        if (known := answers.get(id(decision))) is None:
            if len(answers) >= _MAX_ANSWERS:
                answers.clear()
            known = answers[id(decision)] = decision, json.dumps(decision.to_json()).encode()
        return known[1]

    def cures(self, miss: Miss) -> bool:
        """Return whether this channel's tables now cover every M that a miss has seen, for the engine that missed.

        The store returns the same object for a miss that has not changed, so most answers are cached.
        """
        cured = self._derived.cured
        if (known := cured.get(id(miss))) is None:
            if len(cured) >= _MAX_ANSWERS:
                cured.clear()
            known = cured[id(miss)] = miss, miss.tunable and self._covers(miss)
        return known[1]

    def _covers(self, miss: Miss) -> bool:
        index, indexes = self.index(miss.device), self._derived.indexes
        if engine := miss.caller:
            key = (miss.device, "against", engine, None, None, *miss.rivals)
            if len(indexes) >= _MAX_INDEXES and key not in indexes:
                indexes.clear()
            index = indexes[key] = indexes.get(key) or index.against(engine, miss.rivals)
        return covers(index, miss.weight, miss.seen)

    def _new_index(self, device: str, name: str | None, cublaslt: str | None, engine: str | None) -> Index:
        versions = versions_with(cublaslt)
        if name is None:
            return self._whole.for_device(device, self.limits(device), versions, engine)
        if name not in (named := self._derived.named):
            if not (entries := [replace(each, named=True) for each in self.entries if each.table.name == name]):
                raise RefusalError(404, f"there is no table {name}")
            named[name] = Index(entries, device)
        return named[name].for_device(device, versions=versions, rival=engine)
