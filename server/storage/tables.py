"""Immutable revisions of tables, and the channels that point at them.

Canary follows stable, except while it has a later revision of its own.
"""

import time
import zlib
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from tuning_tables import KNOWN_LIMITS, Table, codec

from ..errors import RefusalError
from ..schemas import CHANNELS, Channel, RevisionInfo
from .database import Database, count_one, counter
from .schema import channels, revisions

_FACTS = [column for column in revisions.columns if column.name != "content"]
_MAX_TRAIL = 1000
MAX_TABLES = 10_000

Trails = dict[str, list[int]]
"""For each channel of a table, the revisions that it has pointed at, with the present one last."""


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
        query = sa.select(revisions.c.content).where(_of(revisions, info.device, info.name))
        with self._database.engine.connect() as connection:
            return bytes(connection.execute(query.where(revisions.c.revision == info.revision)).scalar_one())

    def table(self, info: RevisionInfo) -> Table:
        return codec.loads(zlib.decompress(self.compressed(info)).decode(), f"{info.device}/{info.name}")

    def publish(
        self,
        table: Table,
        channel: Channel = "stable",
        agreed: Callable[[RevisionInfo | None], bool] = lambda _: True,
        *,
        shipped_text: bytes | None = None,
        message: str = "",
        publisher: str = "",
    ) -> tuple[RevisionInfo, bool]:
        """Publish a table to a channel, and return the revision and whether it is new.

        `agreed` is called under the lock with the channel's present revision, and may refuse to replace it.
        `shipped_text` is the stored form of a table that came with the package.
        """
        shipped = shipped_text is not None
        text = shipped_text or codec.dumps(table).encode()
        digest, content = codec.digest_of(text), zlib.compress(text)
        device, name = table.device, table.name
        with self._database.writing("tables") as connection:
            trails = _trails(connection, device, name)
            present = _info(connection, device, name, head, trails) if (head := _head(trails, channel)) else None
            if not agreed(present):
                raise RefusalError(412, f"{device}/{name} has changed; fetch it again and merge")
            if present and present.digest == digest:
                return present, False
            if not trails:
                if counter(connection, "names") >= MAX_TABLES:
                    raise RefusalError(422, f"more tables than the limit of {MAX_TABLES}")
                count_one(connection, "names")
            number = 1 + _last_revision(connection, device, name)
            facts = {"rows": len(table.rows) + len(table.foreign_rows), "opt_in": table.opt_in, "shipped": shipped}
            record = {"device": device, "name": name, "revision": number, "digest": digest, "content": content}
            credit = {"created": time.time(), "message": message, "publisher": publisher}
            connection.execute(revisions.insert().values(**record, **facts, **credit))
            return self._point(connection, device, name, channel, number, trails), True

    def promote(self, device: str, name: str, channel: Channel, revision: int | None) -> RevisionInfo:
        with self._database.writing("tables") as connection:
            trails = _known_trails(connection, device, name)
            if not (revision or trails.get("canary")):
                raise RefusalError(409, f"{device}/{name} has nothing on canary; name a revision")
            return self._point(connection, device, name, channel, revision or trails["canary"][-1], trails)

    def rollback(self, device: str, name: str, channel: Channel) -> RevisionInfo:
        with self._database.writing("tables") as connection:
            trails = _known_trails(connection, device, name)
            earlier = trails | {channel: trails.get(channel, [])[:-1]}
            if not trails.get(channel) or not (number := _head(earlier, channel)):
                hint = "a rollback with --withdraw takes its rows out of service"
                raise RefusalError(409, f"{device}/{name} has no earlier revision on {channel}; {hint}")
            self._save(connection, device, name, earlier)
            return _info(connection, device, name, number, earlier)

    def _point(
        self, connection: sa.Connection, device: str, name: str, channel: Channel, number: int, trails: Trails
    ) -> RevisionInfo:
        if trails.get(channel, [])[-1:] != [number]:
            trails = trails | {channel: [*trails.get(channel, []), number][-_MAX_TRAIL:]}
        if channel == "stable" and (_head(trails, "canary") or 0) <= number:
            trails = trails | {"canary": []}
        info = _info(connection, device, name, number, trails)
        self._save(connection, device, name, trails)
        return info

    def _save(self, connection: sa.Connection, device: str, name: str, trails: Trails) -> None:
        connection.execute(channels.delete().where(_of(channels, device, name)))
        table = {"device": device, "name": name, "generation": counter(connection, "tables")}
        records = [table | {"channel": which, "trail": trail} for which, trail in trails.items() if trail]
        connection.execute(channels.insert(), records)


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
