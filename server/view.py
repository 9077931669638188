"""One channel's tables in memory, ready for lookups."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tuning_tables import Decision, Entry, Index, Table, device_slug
from tuning_tables.misses import Miss

from .errors import RefusalError
from .schemas import RevisionInfo

_MAX_INDEXES = 16
_MAX_ANSWERS = 10_000


class View:
    def __init__(self, listing: Sequence[RevisionInfo], tables: Mapping[str, Table], allow_replayed: bool) -> None:
        """`tables` are by digest. One that is not among them is listed for hosts, and answers no lookup."""
        self.listing = listing
        self.tables = {info.digest: tables[info.digest] for info in listing if info.digest in tables}
        self._entries = [Entry(table, "server") for table in self.tables.values()]
        self._allow_replayed = allow_replayed
        self._indexes: dict[tuple[str, str | None], Index] = {}
        self._arranged: dict[str | None, Index] = {}
        self._answers: dict[int, tuple[Decision, bytes]] = {}

    def index(self, device: str, table: str | None = None) -> Index:
        if (index := self._indexes.get((device, table))) is None:
            if len(self._indexes) >= _MAX_INDEXES:
                self._indexes.clear()
            key = (device_slug(device), table)
            index = self._indexes[device, table] = self._indexes[key] = self._indexes.get(key) or self._new_index(*key)
        return index

    def answer(self, decision: Decision) -> bytes:
        """As JSON. An index hands out the same decision for all M of a row, so most answers are ready."""
        if (known := self._answers.get(id(decision))) is None:
            if len(self._answers) >= _MAX_ANSWERS:
                self._answers.clear()
            known = self._answers[id(decision)] = decision, json.dumps(decision.to_json()).encode()
        return known[1]

    def cures(self, miss: Miss) -> bool:
        return miss.tunable and all(each.hit for each in self.index(miss.device).across(miss.weight, miss.seen))

    def _new_index(self, device: str, table: str | None) -> Index:
        if table not in self._arranged:
            named = [replace(each, named=True) for each in self._entries if each.table.name == table]
            if table is not None and not named:
                raise RefusalError(404, f"there is no table {table}")
            self._arranged[table] = Index(named or self._entries, device, allow_replayed=self._allow_replayed)
        return self._arranged[table].for_device(device)
