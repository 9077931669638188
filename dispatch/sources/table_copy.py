"""A local copy of a server's tables, so that a host can start with them while the server is down."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from tuning_tables import Table, TableError, codec, read_table
from tuning_tables.files import cache_dir, write_atomically
from tuning_tables.layering import Served
from tuning_tables.remote import Listing, Revision

from ..logs import warn_once
from ..settings import Settings

_LISTING = TypeAdapter(Listing)


def folder_of(url: str, settings: Settings) -> Path:
    """Return the folder in which a host keeps what it last got from a server."""
    return (settings.cache_dir or cache_dir()) / "servers" / hashlib.sha256(os.fsencode(url)).hexdigest()[:16]


class TableCopy:
    """The revisions last fetched from one server, in memory and in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, tuple[Revision, Served]] = {}
        with suppress(OSError, ValueError):
            for revision in _LISTING.validate_json((folder / "listing").read_bytes()):
                with suppress(TableError):
                    self._held[_key(revision)] = revision, self._read(revision)

    @property
    def tables(self) -> list[Served]:
        return [served for _, served in self._held.values()]

    @property
    def revisions(self) -> dict[str, int]:
        return {key: revision.revision for key, (revision, _) in self._held.items()}

    @property
    def digests(self) -> list[tuple[str, int | None]]:
        """The tables' digests and bases. Unlike revision numbers, they stay unique after a server loses its data."""
        return [(revision.digest, revision.base) for revision, _ in self._held.values()]

    def follow(self, listing: Sequence[Revision], fetch: Callable[[Revision], Served]) -> None:
        """Fetch the listed revisions that have changed. If one cannot be read, the previous revision is kept."""
        held = {}
        for revision in listing:
            if before := self._held.get(_key(revision)):
                held[_key(revision)] = before
            if before and (before[0].digest, before[0].base) == (revision.digest, revision.base):
                held[_key(revision)] = revision, before[1]
                continue
            try:
                held[_key(revision)] = revision, fetch(revision)
            except TableError as error:
                warn_once(f"a table from the server is left out: {error}")
        changed = [each for each, _ in held.values()] != [each for each, _ in self._held.values()]
        self._held = held
        if changed:
            self._save()

    def _paths(self, revision: Revision) -> tuple[Path, Path]:
        """Return the files of a revision's table and of its base."""
        return self._folder / f"{revision.digest}.json", self._folder / f"{revision.digest}-{revision.base}.json"

    def _read(self, revision: Revision) -> Served:
        own, base = self._paths(revision)
        table = read_table(own)
        return Served(table, table if revision.shipped else read_table(base) if revision.base else None)

    def _save(self) -> None:
        files: dict[Path, Table] = {}
        for revision, (table, base) in self._held.values():
            own, of_base = self._paths(revision)
            files |= {own: table} | ({of_base: base} if base and not revision.shipped else {})
        try:
            for path, table in files.items():
                write_atomically(path, codec.dumps(table).encode(), durable=False)
            write_atomically(self._folder / "listing", _LISTING.dump_json([each for each, _ in self._held.values()]))
            for path in set(self._folder.glob("*.json")) - files.keys():
                path.unlink(missing_ok=True)
        except OSError as error:
            warn_once(f"the server's tables cannot be kept in {self._folder}: {error.strerror}")


def _key(revision: Revision) -> str:
    return f"{revision.device}/{revision.name}"
