"""Finding tables: those that the user names, then the user's folder, then the shipped ones."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache
from pathlib import Path

from .devices import device_slug
from .errors import GemmDispatchError, InputError
from .files import SHIPPED_TABLES, expanded, user_tables_dir
from .layering import Served
from .store import read_table, table_path
from .table import Table

_SOURCE = re.compile(r"https?://[^,;\s]+|[^,;:\s][^,;:]*")
_read_shipped = cache(read_table)


class Tier(IntEnum):
    """Where a table was found. A lower tier wins."""

    CONFIGURED = 0
    USER = 1
    SHIPPED = 2


@dataclass(frozen=True)
class Entry:
    """A table, and its place in the search order."""

    table: Table
    location: str
    tier: Tier = Tier.CONFIGURED
    position: int = 0
    """The index of its source among the configured ones. An earlier source wins."""
    named: bool = False
    """Whether the user asked for it by name or by file, so that it serves even if it is opt-in or replayed."""
    checked: bool = False
    """Whether its rows have passed `Table.check`, so that lookups under its own limits skip the legality check."""


@dataclass
class Catalog:
    """All the tables that were found, in search order, and what could not be read."""

    entries: list[Entry] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """A message for each source or file that could not be read."""
    damaged: dict[str, str] = field(default_factory=dict)
    """The messages about damaged files, by each file's stem."""


Fetcher = Callable[[str], Iterable[Served]]
"""A function that returns the tables of a server URL."""


def split_sources(text: str) -> list[str]:
    """Return the files, folders, table names and URLs in a `DISPATCH_TABLES` value. Commas or colons part them."""
    return [source.strip() for source in _SOURCE.findall(text)]


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def load_catalog(sources: Sequence[str] | None = None, fetch: Fetcher | None = None) -> Catalog:
    """Return every table in search order. `sources` defaults to `DISPATCH_TABLES`.

    A source that cannot be read is listed in `faults`, and raises nothing.
    """
    if sources is None:
        sources = split_sources(os.environ.get("DISPATCH_TABLES", ""))
    catalog = Catalog()
    names: list[tuple[int, str]] = []
    served: list[Served] = []
    for position, source in enumerate(sources):
        path = expanded(source)
        if is_url(source):
            served += _add_server(catalog, source, position, fetch)
        elif os.path.isdir(path):
            _add_folder(catalog, path, Tier.CONFIGURED, position)
        elif os.path.exists(path):
            _add_file(catalog, path, Tier.CONFIGURED, position, named=True)
        else:
            names.append((position, source))
    _add_folder(catalog, user_tables_dir(), Tier.USER)
    _add_folder(catalog, SHIPPED_TABLES, Tier.SHIPPED)
    for each in served:
        catalog.entries = [rest for entry in catalog.entries if (rest := _left_by(each, entry))]
    for position, name in names:
        _promote(catalog, name, position)
    catalog.entries.sort(key=lambda entry: (entry.tier, entry.position))
    return catalog


def find_table(name_or_file: str, device: str | None = None, fetch: Fetcher | None = None) -> Entry:
    """Return the table in a file, or the first of that name in search order. `device` narrows the choice."""
    return find_tables(name_or_file, device, fetch)[0]


def find_tables(name_or_file: str, device: str | None = None, fetch: Fetcher | None = None) -> list[Entry]:
    """Return the table in a file, or every table of that name in search order. `device` narrows the choice."""
    found = _named(name_or_file, fetch)
    if own := [entry for entry in found if device is None or entry.table.device == device_slug(device)]:
        return own
    devices = ", ".join(sorted({entry.table.device for entry in found}))
    raise InputError(f"there is no table {name_or_file} for {device}, only for {devices}")


def _named(name_or_file: str, fetch: Fetcher | None) -> list[Entry]:
    path = expanded(name_or_file)
    if os.path.isfile(path) or path.suffix.lower() == ".json" or len(path.parts) > 1:
        return [Entry(read_table(path), str(path), named=True)]
    catalog = load_catalog(fetch=fetch)
    if fault := catalog.damaged.get(name_or_file):  # a damaged copy must not pass for an absent one
        raise InputError(fault)
    found = [entry for entry in catalog.entries if entry.table.name == name_or_file]
    if not found:
        known = ", ".join(sorted({entry.table.name for entry in catalog.entries}))
        raise InputError(f"no table or file is named {name_or_file[:120]!r}; the tables are {known}")
    return [replace(entry, named=True) for entry in found]


def is_shipped(table: Table) -> bool:
    """Return whether this release ships exactly this table."""
    return ships(table.device, table.name) and _read_shipped(_shipped_path(table.device, table.name)) == table


def ships(device: str, name: str) -> bool:
    """Return whether this release ships a table of this device and name."""
    return _shipped_path(device, name).exists()


def _shipped_path(device: str, name: str) -> Path:
    return table_path(SHIPPED_TABLES, device, name)


def _left_by(served: Served, entry: Entry) -> Entry | None:
    """Return an entry as it serves beside a server's table. A shipped one loses what users replaced or withdrew."""
    if entry.tier < Tier.SHIPPED or (entry.table.device, entry.table.name) != (served.table.device, served.table.name):
        return entry
    rest = served.beneath(entry.table)
    return replace(entry, table=rest) if rest else None


def _add_server(catalog: Catalog, url: str, position: int, fetch: Fetcher | None) -> list[Served]:
    try:
        if fetch is None:
            raise InputError("a table server is not consulted here; `tuner pull` copies its tables")
        served = list(fetch(url))
    except GemmDispatchError as error:
        catalog.faults.append(f"{url}: {error}")
        return []
    catalog.entries += [Entry(each.table, url, Tier.CONFIGURED, position) for each in served]
    return served


def _add_folder(catalog: Catalog, folder: Path, tier: Tier, position: int = 0) -> None:
    try:
        paths = sorted([*folder.glob("*.json"), *folder.glob("*/*.json")])
    except OSError as error:
        catalog.faults.append(f"{folder}: {error.strerror}")
        return
    for path in paths:
        if not path.name.startswith("."):
            _add_file(catalog, path, tier, position)


def _add_file(catalog: Catalog, path: Path, tier: Tier, position: int, *, named: bool = False) -> None:
    read = _read_shipped if tier is Tier.SHIPPED else read_table
    try:
        catalog.entries.append(Entry(read(path), str(path), tier, position, named))
    except InputError as error:
        catalog.faults.append(str(error))
        catalog.damaged.setdefault(path.stem, str(error))


def _promote(catalog: Catalog, name: str, position: int) -> None:
    """Move the first table of this name for each device to the name's place in the order, unless it is earlier.

    Later ones of the name stay where they are, and serve the rows that it lacks.
    """
    devices: set[str] = set()
    for at, entry in enumerate(catalog.entries):
        if entry.table.name == name and entry.table.device in devices:
            catalog.entries[at] = replace(entry, named=True)
        elif entry.table.name == name:
            devices.add(entry.table.device)
            tier, place = min((entry.tier, entry.position), (Tier.CONFIGURED, position))
            catalog.entries[at] = replace(entry, tier=tier, position=place, named=True)
    if not devices:
        catalog.faults.append(f"{name}: no such file, folder or table")
