"""A local copy of a server's tables, so that a host can start with them while the server is down."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from tuning_tables import Table, TableError, codec, read_table
from tuning_tables.files import write_atomically
from tuning_tables.remote import Listing, Revision

from ..logs import warn_once

_LISTING = TypeAdapter(Listing)


class TableCopy:
    """The revisions last fetched from one server, in memory and in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, tuple[Revision, Table]] = {}
        with suppress(OSError, ValueError):
            for revision in _LISTING.validate_json((folder / "listing").read_bytes()):
                with suppress(TableError):
                    self._held[_key(revision)] = revision, read_table(folder / f"{revision.digest}.json")

    @property
    def tables(self) -> list[Table]:
        return [table for _, table in self._held.values()]

    @property
    def revisions(self) -> dict[str, int]:
        return {key: revision.revision for key, (revision, _) in self._held.items()}

    @property
    def digests(self) -> list[str]:
        """The tables' content digests. Unlike revision numbers, they stay unique after a server loses its data."""
        return [revision.digest for revision, _ in self._held.values()]

    def follow(self, listing: Sequence[Revision], fetch: Callable[[Revision], Table]) -> None:
        """Fetch the listed revisions that have changed. If one cannot be read, the previous revision is kept."""
        held = {}
        for revision in listing:
            if before := self._held.get(_key(revision)):
                held[_key(revision)] = before
            if before and before[0].digest == revision.digest:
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

    def _save(self) -> None:
        files = {self._folder / f"{revision.digest}.json": table for revision, table in self._held.values()}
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
