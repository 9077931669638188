"""The server's state: its stores, and views of the tables that follow the database."""

import logging
import threading
import time
from contextlib import suppress

from sqlalchemy.exc import SQLAlchemyError

from tuning_tables import OriginKind, Table, TableError, codec
from tuning_tables.devices import DEFAULT_DEVICE
from tuning_tables.files import SHIPPED_TABLES
from tuning_tables.misses import Miss

from .errors import RefusalError
from .schemas import Channel, Host, RevisionInfo
from .settings import Settings
from .storage import Database, ReportStore, TableStore
from .storage.tables import digest_of
from .view import View

_FOLLOW_SECONDS = 0.5
ACTIVE_SECONDS = 3600
"""A host that has not reported for this long is taken to be gone."""

_log = logging.getLogger("gemm_dispatch_server")


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = Database(settings.data, settings.database.get_secret_value() if settings.database else None)
        self.tables = TableStore(self.database)
        self.reports = ReportStore(self.database, settings.max_misses, settings.max_hosts)
        self.views: dict[Channel, View] = {}
        self._generation = -1
        self._refreshing = threading.Lock()
        self._stopped = threading.Event()
        self.refresh(*self._seed())
        threading.Thread(target=self._follow, name="follow", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()
        self.database.engine.dispose()

    def refresh(self, *parsed: tuple[RevisionInfo, Table]) -> None:
        """Bring the views up to date. `parsed` are tables that need not be read again."""
        with self._refreshing:
            if (generation := self.database.generation()) == self._generation:
                return
            known = {digest: table for view in self.views.values() for digest, table in view.tables.items()}
            known |= {info.digest: table for info, table in parsed}
            listings = {channel: self.tables.current(channel) for channel in _CHANNELS}
            for info in (info for listing in listings.values() for info in listing if info.digest not in known):
                try:
                    known[info.digest] = self.tables.table(info)
                except TableError as error:  # as one from a replica of a later release; it can be rolled back
                    _log.warning("revision %d answers no lookup here: %s", info.revision, error)
            views = {channel: View(listings[channel], known, self.settings.allow_replayed) for channel in listings}
            # Arranged now, or the first lookup would hold up all the others.
            views["stable"].index(DEFAULT_DEVICE)
            self.views, self._generation = views, generation

    def table(self, info: RevisionInfo) -> Table:
        return self.views["stable"].tables.get(info.digest) or self.tables.table(info)

    def checked(self, content: str, device: str, name: str) -> Table:
        table = codec.loads(content, "the upload")
        if (table.device, table.name) != (device, name):
            raise RefusalError(422, f"the upload is {table.device}/{table.name}, and the path says {device}/{name}")
        origins = [row.origin.kind for row in table.rows]
        origins += [row.stored.get("origin", {}).get("kind") for row in table.foreign_rows]
        if OriginKind.REPLAYED in origins and not self.settings.allow_replayed:
            raise RefusalError(422, "the table has replayed rows, which need a server started with --allow-replayed")
        return table

    def open_misses(self, captured: bool, device: str | None = None, op: str | None = None) -> list[Miss]:
        """Those that no table on stable cures, costliest first."""
        chosen = (each for each in self.reports.misses() if device in (None, each.device) and op in (None, each.op))
        return [miss for miss in chosen if miss.captured == captured and not self.views["stable"].cures(miss)]

    def hosts(self) -> list[Host]:
        hosts = self.reports.hosts(time.time() - ACTIVE_SECONDS)
        for host in hosts:
            listing = (info for info in self.views[host.channel].listing if not info.opt_in)
            due = {f"{info.device}/{info.name}": info.revision for info in listing if info.device in host.devices}
            host.behind = [table for table in due if host.revisions.get(table) != due[table]]
            if host.graph_revisions is not None:
                host.graphs_behind = [table for table in due if host.graph_revisions.get(table) != due[table]]
        return hosts

    def _seed(self) -> list[tuple[RevisionInfo, Table]]:
        """A shipped table is added, or brought up to this release, until somebody publishes under its name."""
        seeded = []
        for path in sorted(SHIPPED_TABLES.glob("*/*.json")):
            text = path.read_bytes()
            table, digest = codec.loads(text, str(path)), digest_of(text)
            history = []
            with suppress(RefusalError):
                history = self.tables.history(table.device, table.name, limit=1000)
            info = next((each for each in history if each.digest == digest), None)
            if info is None and all(each.shipped for each in history):
                info, _ = self.tables.publish(table, shipped_text=text)
            seeded += [(info, table)] if info else []
        return seeded

    def _follow(self) -> None:
        """Other workers and replicas write too."""
        while not self._stopped.wait(_FOLLOW_SECONDS):
            try:
                self.refresh()
            except SQLAlchemyError as error:
                _log.warning("the database does not answer, so lookups use the last tables: %s", type(error).__name__)
                self._stopped.wait(5)
            except Exception:  # this thread must outlive anything, or lookups would never change again
                _log.exception("the tables cannot be followed")
                self._stopped.wait(5)


_CHANNELS: tuple[Channel, ...] = ("stable", "canary")
