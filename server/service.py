"""The server's state: its stores, and views of the tables that follow the database."""

import threading
import time
from contextlib import suppress
from functools import lru_cache

from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from tuning_tables import OriginKind, Table, TableError, codec
from tuning_tables.diff import Comparison, compare
from tuning_tables.files import SHIPPED_TABLES
from tuning_tables.misses import Miss

from .channel_view import ChannelView
from .errors import RefusalError
from .hosts import mark_behind
from .loaded_tables import LoadedTables
from .schemas import CHANNELS, Channel, Host, RevisionInfo
from .settings import MAX_TABLE_ROWS, Settings
from .storage import Database, ReportStore, TableStore
from .storage.faults import log, report_fault

_FOLLOW_SECONDS = 0.5
_COMPARISONS_KEPT = 32
ACTIVE_SECONDS = 3600
"""A host that has not reported for this long is taken to be gone."""


class Service:
    """Everything that the routes share. A background thread keeps its views in step with the database."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = Database(settings.data, settings.database.get_secret_value() if settings.database else None)
        self.tables = TableStore(self.database)
        self.reports = ReportStore(self.database, settings.max_misses, settings.max_hosts)
        self._loaded = LoadedTables()
        self.views = {channel: ChannelView(self._loaded, settings.allow_replayed) for channel in CHANNELS}
        self._compared = lru_cache(_COMPARISONS_KEPT)(self._compare)
        self._generation = -1
        self._refreshing = threading.Lock()
        self._stopped = threading.Event()
        seeded = []
        try:
            self.database.check_writable()
            seeded = self._seed()
        except DBAPIError as error:  # what it holds can still be served
            report_fault(error)
        self.refresh(*seeded)
        threading.Thread(target=self._follow, name="follow", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()
        self.database.engine.dispose()

    def refresh(self, *parsed: tuple[RevisionInfo, Table]) -> None:
        """Bring the views up to date. `parsed` are tables that need not be read again."""
        with self._refreshing:
            if (generation := self.database.generation()) == self._generation:
                return
            moved, known = self.tables.moved_since(self._generation), {info.digest: table for info, table in parsed}
            arriving = {info.digest: info for heads in moved.values() for info in heads.values()}
            for digest, info in arriving.items():
                try:
                    if not self._loaded.table(digest):
                        self._loaded.add(digest, known.get(digest) or self.tables.table(info))
                except TableError as error:  # as one from a replica of a later release; it can be rolled back
                    log.warning("revision %d answers no lookup here: %s", info.revision, error)
            before = [view.heads.get(table) for view in self.views.values() for table in moved["canary"]]
            for channel, view in self.views.items():
                if moved[channel]:
                    view.move(moved[channel])
            for digest in {info.digest for info in before if info} - arriving.keys():
                self._loaded.remove(digest)
            self._generation = generation

    def head(self, device: str, name: str, channel: Channel) -> RevisionInfo | None:
        """Return a channel's revision of a table from the database, since a view may be half a second behind."""
        with suppress(RefusalError):
            return self.tables.find(device, name, channel)
        return None

    def table(self, info: RevisionInfo) -> Table:
        return self._loaded.table(info.digest) or self.tables.table(info)

    def compare(self, old: RevisionInfo | None, new: RevisionInfo) -> Comparison:
        return self._compared(new.device, new.name, old.revision if old else None, new.revision)

    def checked(self, content: bytes | bytearray, device: str, name: str) -> Table:
        """Parse an uploaded table, and refuse one that does not match its path or that has replayed rows."""
        table = codec.loads(content, "the upload", MAX_TABLE_ROWS)
        if (table.device, table.name) != (device, name):
            raise RefusalError(422, f"the upload is {table.device}/{table.name}, and the path says {device}/{name}")
        origins = [row.origin.kind for row in table.rows]
        origins += [row.stored.get("origin", {}).get("kind") for row in table.foreign_rows]
        if OriginKind.REPLAYED in origins and not self.settings.allow_replayed:
            raise RefusalError(422, "the table has replayed rows, which need a server started with --allow-replayed")
        return table

    def open_misses(self, device: str | None = None, op: str | None = None) -> list[Miss]:
        """Return the misses that no table on stable cures, costliest first."""
        chosen = (each for each in self.reports.misses() if device in (None, each.device) and op in (None, each.op))
        return [miss for miss in chosen if not self.views["stable"].cures(miss)]

    def hosts(self) -> list[Host]:
        hosts = self.reports.hosts(time.time() - ACTIVE_SECONDS)
        mark_behind(hosts, self.views)
        return hosts

    def _compare(self, device: str, name: str, old: int | None, new: int) -> Comparison:
        def revision(number: int) -> Table:
            return self.table(self.tables.find(device, name, revision=number))

        return compare(revision(old) if old else None, revision(new))

    def _seed(self) -> list[tuple[RevisionInfo, Table]]:
        """Add each shipped table, or update it to this release's, unless somebody has published under its name."""
        seeded = []
        for path in sorted(SHIPPED_TABLES.glob("*/*.json")):
            text = path.read_bytes()
            table, digest = codec.loads(text, str(path)), codec.digest_of(text)
            history = []
            with suppress(RefusalError):
                history = self.tables.history(table.device, table.name, limit=1000)
            info = next((each for each in history if each.digest == digest), None)
            if info is None and all(each.shipped for each in history):
                info, _ = self.tables.publish(table, shipped_text=text)
            seeded += [(info, table)] if info else []
        return seeded

    def _follow(self) -> None:
        """Poll the database for what other workers and replicas have written."""
        while not self._stopped.wait(_FOLLOW_SECONDS):
            try:
                self.refresh()
            except SQLAlchemyError as error:
                report_fault(error)
                self._stopped.wait(5)
            except Exception:  # this thread must outlive anything, or lookups would never change again
                log.exception("the tables cannot be followed")
                self._stopped.wait(5)
