"""The revisions that some channel points at, in memory, with their rows by weight."""

from collections import defaultdict
from typing import NamedTuple

from tuning_tables import Entry, Row, Table
from tuning_tables.keys import WeightKey


class WeightRows(NamedTuple):
    """The rows that one revision has for one weight."""

    digest: str
    entry: Entry
    rows: list[Row]


class LoadedTables:
    """The loaded revisions, by digest. One thread adds and removes them while others read."""

    def __init__(self) -> None:
        self._tables: dict[str, Table] = {}
        self.by_weight: dict[WeightKey, dict[str, WeightRows]] = {}

    def table(self, digest: str) -> Table | None:
        return self._tables.get(digest)

    def rows_of(self, key: WeightKey) -> list[WeightRows]:
        return list(self.by_weight.get(key, {}).values())

    def add(self, digest: str, table: Table) -> None:
        entry, groups = Entry(table, "server", checked=True), defaultdict(list)
        for row in table.rows:
            groups[row.key].append(row)
        for key, rows in groups.items():
            self.by_weight.setdefault(key, {})[digest] = WeightRows(digest, entry, rows)
        self._tables[digest] = table

    def remove(self, digest: str) -> None:
        table = self._tables.pop(digest, None)
        for key in {row.key for row in table.rows} if table else ():
            del self.by_weight[key][digest]
            if not self.by_weight[key]:
                del self.by_weight[key]
