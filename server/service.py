"""The server's state: its stores, and views of the tables that follow the database."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from tuning_tables import OriginKind, Table, TableError, codec
from tuning_tables.diff import Comparison, compare
from tuning_tables.layering import Served
from tuning_tables.misses import MISSES_TABLE, Miss
from tuning_tables.review import Effect, Side, review

from . import upgrades
from .channel_view import ChannelView, TableId
from .errors import RefusalError
from .hosts import mark_behind
from .loaded_tables import LoadedTables
from .schemas import CHANNELS, Channel, Host, RevisionInfo, Switch, SwitchChange
from .settings import MAX_TABLE_ROWS, Settings
from .storage import Database, ReportStore, SwitchStore, TableStore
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
        self._switch = SwitchStore(self.database)
        self._loaded = LoadedTables()
        self.views = {channel: ChannelView(self._loaded, settings.allow_replayed) for channel in CHANNELS}
        self.shipped = upgrades.read_shipped()
        self._compared = lru_cache(_COMPARISONS_KEPT)(self._compare)
        self._reviewed = lru_cache(_COMPARISONS_KEPT)(self._review)
        self._generation = -1
        self._refreshing = threading.Lock()
        self._stopped = threading.Event()
        try:
            self.database.check_writable()
            upgrades.seed(self.tables, list(self.shipped.values()))
        except DBAPIError as error:  # what it holds can still be served
            report_fault(error)
        self.refresh()
        threading.Thread(target=self._follow, name="follow", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()
        self.database.engine.dispose()

    def refresh(self, parsed: Mapping[str, Table] | None = None) -> None:
        """Bring the views up to date. `parsed` are tables that need not be read again, by digest."""
        with self._refreshing:
            if (generation := self.database.generation()) == self._generation:
                return
            moved, known = self.tables.moved_since(self._generation), parsed or {}
            arriving = {info.digest: info for heads in moved.values() for info in heads.values()}
            for digest, info in arriving.items():
                try:
                    if not self._loaded.table(digest):
                        self._loaded.add(digest, known.get(digest) or self.table(info))
                except TableError as error:  # as one from a replica of a later release; it can be rolled back
                    log.warning("revision %d answers no lookup here: %s", info.revision, error)
            before = [view.heads.get(table) for view in self.views.values() for table in moved["canary"]]
            for channel, view in self.views.items():
                if moved[channel] or self._generation < 0:
                    self._move(view, moved[channel])
            for digest in {info.digest for info in before if info} - arriving.keys():
                self._loaded.remove(digest)
            self._reviewed.cache_clear()
            self.switch = self._switch.get()
            """The fleet's switch. Like the tables, it is still served while the database is down."""
            self._generation = generation

    def set_switch(self, change: SwitchChange) -> Switch:
        self._switch.set(change)
        self.refresh()
        return self.switch

    def head(self, device: str, name: str, channel: Channel) -> RevisionInfo | None:
        """Return a channel's revision of a table from the database, since a view may be half a second behind."""
        with suppress(RefusalError):
            return self.tables.find(device, name, channel)
        return None

    def table(self, info: RevisionInfo) -> Table:
        if (shipped := self.shipped.get((info.device, info.name))) and shipped.digest == info.digest:
            return shipped.table
        return self._loaded.table(info.digest) or self.tables.table(info)

    def base_table(self, info: RevisionInfo) -> Table | None:
        """Return the shipped table that a revision was made from."""
        return self._revision(info.device, info.name, info.base) if info.base else None

    def served(self, info: RevisionInfo) -> Served:
        table = self.table(info)
        return Served(table, table if info.shipped else self.base_table(info))

    def side(self, channel: Channel, device: str, name: str, served: Served | None) -> Side:
        """Return a channel as it would be with this version of one table, or with none."""
        return self.views[channel].side(device, name, served and served.table, self._beneath((device, name), served))

    def review(self, old: RevisionInfo | None, new: RevisionInfo) -> dict[str, list[Effect]]:
        """Return what each engine would run differently, if one revision took another's place on stable."""
        return self._reviewed(new.device, new.name, old.revision if old else None, new.revision, self._generation)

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

    def open_misses(self, device: str | None = None, op: str | None = None, engine: str | None = None) -> list[Miss]:
        """Return the misses that no table on stable cures, costliest first."""
        chosen = (each for each in self.reports.misses() if device in (None, each.device) and op in (None, each.op))
        return [miss for miss in chosen if engine in (None, miss.caller) and not self.views["stable"].cures(miss)]

    def in_flight(self) -> list[RevisionInfo]:
        """Return the revisions that only canary has, newest first."""
        only = (info for info in self.views["canary"].listing if "stable" not in info.channels)
        return sorted(only, key=lambda info: -info.created)

    def cure_channel(self, device: str | None) -> Channel:
        """Return where to publish rows for a device's misses: on canary if others wait there, and else on stable."""
        devices = {info.device for info in self.in_flight() if info.name == MISSES_TABLE}
        return "canary" if device in devices or (devices and device is None) else "stable"

    def hosts(self) -> list[Host]:
        hosts = self.reports.hosts(time.time() - ACTIVE_SECONDS)
        mark_behind(hosts, self.views)
        return hosts

    def _compare(self, device: str, name: str, old: int | None, new: int) -> Comparison:
        return compare(self._revision(device, name, old) if old else None, self._revision(device, name, new))

    def _review(self, device: str, name: str, old: int | None, new: int, generation: int) -> dict[str, list[Effect]]:
        """Review two revisions of a table. A review depends on every table, so `generation` is in its cache key."""
        infos = (self.tables.find(device, name, revision=number) if number else None for number in (old, new))
        before, after = (self.side("stable", device, name, self.served(info) if info else None) for info in infos)
        return review(before, after)

    def _revision(self, device: str, name: str, number: int) -> Table:
        return self.table(self.tables.find(device, name, revision=number))

    def _beneath(self, table: TableId, served: Served | None) -> Table | None:
        """Return the shipped rows that a host of this release has under a channel's table, or where there is none."""
        if not (shipped := self.shipped.get(table)):
            return None
        if served is None:
            return shipped.table
        return None if served.base is shipped.table else served.beneath(shipped.table)

    def _move(self, view: ChannelView, heads: Mapping[TableId, RevisionInfo]) -> None:
        beneath: dict[TableId, Table | None] = dict.fromkeys(heads)
        for table in self.shipped.keys() & heads.keys() if view.heads else self.shipped:
            with suppress(TableError):
                beneath[table] = self._beneath(table, self.served(heads[table]) if table in heads else None)
        view.move(heads, beneath)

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
