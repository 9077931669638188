"""Immutable revisions of tables, and the channels that point at them.

Canary follows stable, except while it has a later revision of its own.
"""

import hashlib
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import sqlalchemy as sa

from tuning_tables import Table, codec

from ..errors import RefusalError
from ..schemas import Channel, RevisionInfo
from .database import Database
from .schema import channels, revisions

_FACTS = [column for column in revisions.columns if column.name != "content"]
_MAX_TRAIL = 1000
MAX_TABLES = 10_000

Trails = dict[str, list[int]]


class TableStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def current(self, channel: Channel) -> list[RevisionInfo]:
        """Every table that the channel has, by device and name."""
        with self._database.engine.connect() as connection:
            trails: dict[tuple[str, str], Trails] = {}
            for device, name, which, trail in connection.execute(channels.select()):
                trails.setdefault((device, name), {})[which] = trail
            heads = ((table, own, _head(own, channel)) for table, own in sorted(trails.items()))
            return [_info(connection, *table, number, own) for table, own, number in heads if number]

    def find(self, device: str, name: str, channel: Channel = "stable", revision: int | None = None) -> RevisionInfo:
        with self._database.engine.connect() as connection:
            trails = _trails(connection, device, name)
            if not (number := revision or _head(trails, channel)):
                raise RefusalError(404, f"there is no table {device}/{name} on {channel}")
            return _info(connection, device, name, number, trails)

    def history(self, device: str, name: str, limit: int, offset: int = 0) -> list[RevisionInfo]:
        """Newest first."""
        with self._database.engine.connect() as connection:
            if not (trails := _trails(connection, device, name)):
                raise RefusalError(404, f"there is no table {device}/{name}")
            query = sa.select(*_FACTS).where(_of(revisions, device, name)).order_by(revisions.c.revision.desc())
            return [_with_channels(row, trails) for row in connection.execute(query.limit(limit).offset(offset))]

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
    ) -> tuple[RevisionInfo, bool]:
        """The revision, and whether it is new. `agreed` is asked of the channel's present one, under the lock.

        `shipped_text` is the stored form of a table that came with the package.
        """
        shipped = shipped_text is not None
        digest, content = _packed([shipped_text] if shipped_text else map(str.encode, codec.lines(table)))
        device, name = table.device, table.name
        with self._database.writing("tables") as connection:
            trails = _trails(connection, device, name)
            present = _info(connection, device, name, head, trails) if (head := _head(trails, channel)) else None
            if not agreed(present):
                raise RefusalError(412, f"{device}/{name} has changed; fetch it again and merge")
            if present and present.digest == digest:
                return present, False
            if not trails and (connection.scalar(sa.select(sa.func.count()).select_from(channels)) or 0) >= MAX_TABLES:
                raise RefusalError(422, f"more tables than the limit of {MAX_TABLES}")
            number = 1 + (
                connection.scalar(sa.select(sa.func.max(revisions.c.revision)).where(_of(revisions, device, name))) or 0
            )
            facts = {"rows": len(table.rows) + len(table.foreign_rows), "opt_in": table.opt_in, "shipped": shipped}
            record = {"device": device, "name": name, "revision": number, "digest": digest, "content": content}
            connection.execute(revisions.insert().values(**record, **facts, created=time.time()))
            return self._point(connection, device, name, channel, number, trails), True

    def promote(self, device: str, name: str, channel: Channel, revision: int | None) -> RevisionInfo:
        with self._database.writing("tables") as connection:
            if not (trails := _trails(connection, device, name)):
                raise RefusalError(404, f"there is no table {device}/{name}")
            if not (revision or trails.get("canary")):
                raise RefusalError(409, f"{device}/{name} has nothing on canary; name a revision")
            return self._point(connection, device, name, channel, revision or trails["canary"][-1], trails)

    def rollback(self, device: str, name: str, channel: Channel) -> RevisionInfo:
        with self._database.writing("tables") as connection:
            if not (trails := _trails(connection, device, name)):
                raise RefusalError(404, f"there is no table {device}/{name}")
            earlier = trails | {channel: trails.get(channel, [])[:-1]}
            if not trails.get(channel) or not (number := _head(earlier, channel)):
                hint = "`tuner rollback --withdraw` takes its rows out of service"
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
        records = [{"device": device, "name": name, "channel": which, "trail": trails[which]} for which in trails]
        connection.execute(channels.insert(), [record for record in records if record["trail"]])


def digest_of(content: bytes) -> str:
    """As `publish` makes it, for a table in its stored form."""
    return hashlib.sha256(content).hexdigest()[:32]


def _packed(text: Iterable[bytes]) -> tuple[str, bytes]:
    digest, packer, pieces = hashlib.sha256(), zlib.compressobj(), []
    for piece in text:
        digest.update(piece)
        pieces.append(packer.compress(piece))
    return digest.hexdigest()[:32], b"".join([*pieces, packer.flush()])


def _of(table: sa.Table, device: str, name: str) -> sa.ColumnElement[bool]:
    return (table.c.device == device) & (table.c.name == name)


def _trails(connection: sa.Connection, device: str, name: str) -> Trails:
    return {row.channel: row.trail for row in connection.execute(channels.select().where(_of(channels, device, name)))}


def _head(trails: Trails, channel: str) -> int | None:
    trail = trails.get(channel) or trails.get("stable")
    return trail[-1] if trail else None


def _info(connection: sa.Connection, device: str, name: str, number: int, trails: Trails) -> RevisionInfo:
    query = sa.select(*_FACTS).where(_of(revisions, device, name), revisions.c.revision == number)
    if (row := connection.execute(query).first()) is None:
        raise RefusalError(404, f"{device}/{name} has no revision {number}")
    return _with_channels(row, trails)


def _with_channels(row: "sa.Row[Any]", trails: Trails) -> RevisionInfo:
    pointing = [channel for channel in ("stable", "canary") if _head(trails, channel) == row.revision]
    return RevisionInfo.model_validate({**row._mapping, "channels": pointing})
