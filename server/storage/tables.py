"""Immutable revisions of tables, and the channels that point at them.

Canary follows stable, except while it has a later revision of its own.
"""

import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from tuning_tables import KNOWN_LIMITS, Table, codec
from tuning_tables.layering import Served

from ..errors import RefusalError
from ..schemas import CHANNELS, Channel, RevisionInfo
from .database import Database, count_one, counter
from .schema import channels, revisions

_earlier = revisions.alias("earlier")
_LAST_SHIPPED = (
    sa.select(sa.func.max(_earlier.c.revision))
    .where(_earlier.c.device == revisions.c.device, _earlier.c.name == revisions.c.name)
    .where(_earlier.c.shipped, _earlier.c.revision <= revisions.c.revision)
    .scalar_subquery()
)
"""The base of a revision that schema 0002 stored. A replica of that release may still add one during an upgrade."""
_FACTS = [
    *(column for column in revisions.columns if column.name not in ("content", "base")),
    sa.func.coalesce(revisions.c.base, _LAST_SHIPPED, 0).label("base"),
]
_MAX_TRAIL = 1000
MAX_TABLES = 10_000

Trails = dict[str, list[int]]
"""For each channel of a table, the revisions that it has pointed at, with the present one last."""
Heads = Mapping[Channel, RevisionInfo | None]
"""Each channel's revision of one table."""


class MovedError(RefusalError):
    """Another publisher has moved one of a table's channels."""


class TableStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def moved_since(self, generation: int) -> dict[Channel, dict[tuple[str, str], RevisionInfo]]:
        """Return each channel's revision of the tables that changed after `generation`, by device and name."""
        heads: dict[Channel, dict[tuple[str, str], RevisionInfo]] = {channel: {} for channel in CHANNELS}
        query = channels.select().where((channels.c.generation > generation) | channels.c.generation.is_(None))
        with self._database.engine.connect() as connection:
            trails: dict[tuple[str, str], Trails] = {}
            for row in connection.execute(query):
                trails.setdefault((row.device, row.name), {})[row.channel] = row.trail
            for table, own in trails.items():
                for number in {trail[-1] for trail in own.values()}:
                    info = _info(connection, *table, number, own)
                    for channel in info.channels:
                        heads[channel][table] = info
        return heads

    def find(self, device: str, name: str, channel: Channel = "stable", revision: int | None = None) -> RevisionInfo:
        with self._database.engine.connect() as connection:
            trails = _trails(connection, device, name)
            if not (number := revision or _head(trails, channel)):
                raise RefusalError(404, f"there is no table {device}/{name} on {channel}{_hint(device)}")
            return _info(connection, device, name, number, trails)

    def heads(self, device: str, name: str) -> Heads:
        """Return both channels' revisions as they were at one moment."""
        with self._database.engine.connect() as connection:
            return TableEdit(connection, device, name).heads()

    def history(self, device: str, name: str, limit: int, offset: int = 0) -> list[RevisionInfo]:
        """Return a table's revisions, newest first."""
        with self._database.engine.connect() as connection:
            trails = _known_trails(connection, device, name)
            query = sa.select(*_FACTS).where(_of(revisions, device, name)).order_by(revisions.c.revision.desc())
            return [_with_channels(row, trails) for row in connection.execute(query.limit(limit).offset(offset))]

    def count_revisions(self, device: str, name: str) -> int:
        with self._database.engine.connect() as connection:
            return _last_revision(connection, device, name)

    def compressed(self, info: RevisionInfo) -> bytes:
        with self._database.engine.connect() as connection:
            return _content(connection, info)

    def table(self, info: RevisionInfo) -> Table:
        return _parsed(self.compressed(info), info)

    @contextmanager
    def editing(self, device: str, name: str, seen: Heads | None = None) -> Iterator["TableEdit"]:
        """Open a transaction on one table. Raise MovedError unless its channels still have the `seen` revisions."""
        with self._database.writing("tables") as connection:
            edit = TableEdit(connection, device, name)
            if seen and edit.heads() != seen:
                raise MovedError(412, f"{device}/{name} has changed; fetch it again and merge")
            yield edit

    def fill_if_new(self, shipped: Iterable[tuple[Table, bytes]]) -> None:
        """Put shipped tables, each with its stored form, on stable if the database has never had a shipped one."""
        with self._database.writing("tables") as connection:
            if not connection.scalar(sa.select(sa.exists().where(revisions.c.shipped))):
                for table, text in shipped:
                    if not (edit := TableEdit(connection, table.device, table.name)).head("canary"):
                        edit.point("stable", edit.add(table, text, shipped=True).revision)

    def publish(
        self, table: Table, channel: Channel = "stable", *, seen: Heads | None = None, text: bytes = b"", **facts: Any
    ) -> tuple[RevisionInfo, bool]:
        """Publish a table to a channel, and return the revision and whether it is new.

        `text` is the table's stored form, if the caller has it already. `facts` go to `TableEdit.add`.
        """
        text = text or codec.dumps(table).encode()
        digest, content = codec.digest_of(text), zlib.compress(text)  # before the lock, since it is slow
        with self.editing(table.device, table.name, seen) as edit:
            if (present := edit.head(channel)) and present.digest == digest:
                return present, False
            return edit.point(channel, edit.add(table, text, content=content, **facts).revision), True

    def promote(
        self, device: str, name: str, channel: Channel, revision: int | None, seen: Heads | None = None
    ) -> RevisionInfo:
        with self.editing(device, name, seen) as edit:
            if not (revision or edit.known_trails().get("canary")):
                raise RefusalError(409, f"{device}/{name} has nothing on canary; name a revision")
            return edit.point(channel, revision or edit.known_trails()["canary"][-1])

    def rollback(self, device: str, name: str, channel: Channel) -> RevisionInfo:
        with self.editing(device, name) as edit:
            trails = edit.known_trails()
            earlier = trails | {channel: trails.get(channel, [])[:-1]}
            if not trails.get(channel) or not (number := _head(earlier, channel)):
                hint = "a rollback with --withdraw takes its rows out of service"
                raise RefusalError(409, f"{device}/{name} has no earlier revision on {channel}; {hint}")
            edit.save(earlier)
            return edit.info(number)


class TableEdit:
    """One table's revisions and channels, as one connection first read them. Changes need a write transaction."""

    def __init__(self, connection: sa.Connection, device: str, name: str) -> None:
        self._connection, self._table = connection, (device, name)
        self._trails = _trails(connection, device, name)

    def known_trails(self) -> Trails:
        return self._trails or _known_trails(self._connection, *self._table)

    def info(self, number: int) -> RevisionInfo:
        return _info(self._connection, *self._table, number, self._trails)

    def head(self, channel: Channel) -> RevisionInfo | None:
        return self.info(number) if (number := _head(self._trails, channel)) else None

    def heads(self) -> Heads:
        return {channel: self.head(channel) for channel in CHANNELS}

    def last(self, **facts: object) -> RevisionInfo | None:
        """Return the latest revision whose columns have these values."""
        query = sa.select(sa.func.max(revisions.c.revision)).where(_of(revisions, *self._table)).filter_by(**facts)
        return self.info(number) if (number := self._connection.scalar(query)) else None

    def served(self, info: RevisionInfo) -> Served:
        def table(each: RevisionInfo) -> Table:
            return _parsed(_content(self._connection, each), each)

        return Served(table(info), table(self.info(info.base)) if info.base else None)

    def add(self, table: Table, text: bytes, *, shipped: bool = False, base: int = 0, **facts: Any) -> RevisionInfo:
        """Store a revision that no channel points at yet. `text` is its stored form, and `facts` are other columns."""
        connection, (device, name) = self._connection, self._table
        if (number := 1 + _last_revision(connection, device, name)) == 1:
            if counter(connection, "names") >= MAX_TABLES:
                raise RefusalError(422, f"more tables than the limit of {MAX_TABLES}")
            count_one(connection, "names")
        facts |= {"rows": len(table.rows) + len(table.foreign_rows), "opt_in": table.opt_in, "created": time.time()}
        facts |= {"digest": codec.digest_of(text), "content": facts.get("content") or zlib.compress(text)}
        facts |= {"shipped": shipped, "base": number if shipped else base}
        connection.execute(revisions.insert().values(device=device, name=name, revision=number, **facts))
        return self.info(number)

    def point(self, channel: Channel, number: int) -> RevisionInfo:
        """Point a channel at a revision. Canary follows stable again, unless its own revision is later."""
        trails = self._trails
        if trails.get(channel, [])[-1:] != [number]:
            trails = trails | {channel: [*trails.get(channel, []), number][-_MAX_TRAIL:]}
        if channel == "stable" and (_head(trails, "canary") or 0) <= number:
            trails = trails | {"canary": []}
        self.save(trails)
        return self.info(number)

    def set_canary(self, trail: list[int]) -> None:
        self.save(self._trails | {"canary": trail})

    def save(self, trails: Trails) -> None:
        connection, (device, name), self._trails = self._connection, self._table, trails
        connection.execute(channels.delete().where(_of(channels, device, name)))
        table = {"device": device, "name": name, "generation": counter(connection, "tables")}
        records = [table | {"channel": which, "trail": trail} for which, trail in trails.items() if trail]
        connection.execute(channels.insert(), records)


def _content(connection: sa.Connection, info: RevisionInfo) -> bytes:
    query = sa.select(revisions.c.content).where(_of(revisions, info.device, info.name))
    return bytes(connection.execute(query.where(revisions.c.revision == info.revision)).scalar_one())


def _parsed(compressed: bytes, info: RevisionInfo) -> Table:
    return codec.loads(zlib.decompress(compressed).decode(), info.path)


def _hint(device: str) -> str:
    return "" if device in KNOWN_LIMITS else f"; the known devices are {', '.join(KNOWN_LIMITS)}"


def _last_revision(connection: sa.Connection, device: str, name: str) -> int:
    return connection.scalar(sa.select(sa.func.max(revisions.c.revision)).where(_of(revisions, device, name))) or 0


def _of(table: sa.Table, device: str, name: str) -> sa.ColumnElement[bool]:
    return (table.c.device == device) & (table.c.name == name)


def _trails(connection: sa.Connection, device: str, name: str) -> Trails:
    return {row.channel: row.trail for row in connection.execute(channels.select().where(_of(channels, device, name)))}


def _known_trails(connection: sa.Connection, device: str, name: str) -> Trails:
    if not (trails := _trails(connection, device, name)):
        raise RefusalError(404, f"there is no table {device}/{name}{_hint(device)}")
    return trails


def _head(trails: Trails, channel: str) -> int | None:
    trail = trails.get(channel) or trails.get("stable")
    return trail[-1] if trail else None


def _info(connection: sa.Connection, device: str, name: str, number: int, trails: Trails) -> RevisionInfo:
    query = sa.select(*_FACTS).where(_of(revisions, device, name), revisions.c.revision == number)
    if (row := connection.execute(query).first()) is None:
        raise RefusalError(404, f"{device}/{name} has no revision {number}{_hint(device)}")
    return _with_channels(row, trails)


def _with_channels(row: "sa.Row[Any]", trails: Trails) -> RevisionInfo:
    pointing = [channel for channel in CHANNELS if _head(trails, channel) == row.revision]
    return RevisionInfo.model_validate({**row._mapping, "channels": pointing})
