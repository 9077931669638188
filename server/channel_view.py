"""One channel's tables in memory, ready for lookups."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tuning_tables import KNOWN_LIMITS, Decision, DeviceLimits, Entry, Index, Match, Table, device_slug
from tuning_tables.devices import DEFAULT_DEVICE
from tuning_tables.fallback_rows import versions_with
from tuning_tables.keys import WeightKey
from tuning_tables.misses import Miss
from tuning_tables.policy import covers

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


class _Matches(Mapping[WeightKey, Sequence[Match]]):
    """The loaded rows that belong to the revisions which one channel points at, by weight."""

    def __init__(self, loaded: LoadedTables, heads: Mapping[tuple[str, str], RevisionInfo]) -> None:
        self._loaded, self._heads = loaded, heads

    def __getitem__(self, key: WeightKey) -> list[Match]:
        chosen = []
        for digest, entry, rows in self._loaded.rows_of(key):
            if (head := self._heads.get((entry.table.device, entry.table.name))) and head.digest == digest:
                chosen += [Match(row, entry) for row in rows]
        return sorted(chosen, key=lambda match: match.entry.table.device)  # as a host has them, to settle ties

    def __iter__(self) -> Iterator[WeightKey]:
        return iter(list(self._loaded.by_weight))

    def __len__(self) -> int:
        return len(self._loaded.by_weight)


class ChannelView:
    """One channel's tables. One thread moves it to new revisions while others read, at no cost for unchanged tables."""

    def __init__(self, loaded: LoadedTables, allow_replayed: bool) -> None:
        self.heads: dict[tuple[str, str], RevisionInfo] = {}
        """The channel's revisions, by device and name. One that could not be loaded is listed but answers no lookup."""
        self._loaded, self._allow_replayed = loaded, allow_replayed
        self.move({})

    def move(self, heads: Mapping[tuple[str, str], RevisionInfo]) -> None:
        self.heads.update(heads)
        matches = _Matches(self._loaded, self.heads)
        self._whole = Index((), DEFAULT_DEVICE, allow_replayed=self._allow_replayed, arranged=matches)
        self._derived = _Derived()

    @property
    def listing(self) -> list[RevisionInfo]:
        """The channel's revisions, sorted by device and name."""
        if (derived := self._derived).listing is None:
            derived.listing = [self.heads[table] for table in sorted(self.heads)]
        return derived.listing

    @property
    def entries(self) -> list[Entry]:
        return [Entry(table, "server") for table in map(self.table, self.listing) if table]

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
        """Return whether this channel's tables now cover every M that a miss has seen."""
        return miss.tunable and covers(self.index(miss.device), miss.weight, miss.seen)

    def _new_index(self, device: str, name: str | None, cublaslt: str | None, engine: str | None) -> Index:
        versions = versions_with(cublaslt)
        if name is None:
            return self._whole.for_device(device, self.limits(device), versions, engine)
        if name not in (named := self._derived.named):
            if not (entries := [replace(each, named=True) for each in self.entries if each.table.name == name]):
                raise RefusalError(404, f"there is no table {name}")
            named[name] = Index(entries, device)
        return named[name].for_device(device, versions=versions, rival=engine)
