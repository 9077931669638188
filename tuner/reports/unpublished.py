"""Keeping the renewed rows of a server's tables on this machine until they are published."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from tuning_tables import Entry, Table, read_table, write_table
from tuning_tables.catalog import is_url
from tuning_tables.diff import paired_rows
from tuning_tables.files import data_dir
from tuning_tables.remote import Address
from tuning_tables.store import table_path
from tuning_tables.table import Ranges, name_from


class UnpublishedRows:
    """The renewed rows of one table on a server, in a folder that dispatch does not read.

    Beside them is a copy of the table that they were renewed from. A row is dropped once the server's table differs
    from that copy in the row's range, so that it never replaces what someone has published since.
    """

    def __init__(self, url: str, served: Table) -> None:
        """`served` is the table as the server has it now."""
        folder = data_dir() / "unpublished" / name_from(Address.parse(url).base)
        self._served, self._renewed, self._originals = served, folder / "renewed", folder / "originals"
        self._is_open = False
        self.table = self._read()

    def applied_to(self, entry: Entry) -> Entry:
        """Return the server's entry as it will be once these rows are published."""
        return replace(entry, table=entry.table.merged_with(self.table)) if self.table.rows else entry

    def open(self) -> Path:
        """Return the file to merge renewed rows into."""
        if not self._is_open:
            write_table(self.table, self._renewed)
            write_table(self._served, self._originals)
            self._is_open = True
        return self._path(self._renewed)

    def remove(self) -> None:
        for folder in (self._renewed, self._originals):
            self._path(folder).unlink(missing_ok=True)

    def _read(self) -> Table:
        served, renewed, originals = self._served, self._path(self._renewed), self._path(self._originals)
        if not (renewed.exists() and originals.exists()):
            return Table(served.name, served.device, served.limits)
        changed: Ranges = defaultdict(list)
        for key, bucket, then, now in paired_rows(read_table(originals).rows, served.rows):
            if (then or now) and not (then and then.is_like(now)):
                changed[key].append(bucket)
        return read_table(renewed).without(changed)

    def _path(self, folder: Path) -> Path:
        return table_path(folder, self._served.device, self._served.name)


def unpublished_rows(entry: Entry, device: str) -> UnpublishedRows | None:
    """Return the store for an entry's renewed rows, or None unless it is a server's table for this device."""
    is_served = is_url(entry.location) and entry.table.device == device and not entry.table.opt_in
    return UnpublishedRows(entry.location, entry.table) if is_served else None
