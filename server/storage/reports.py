"""Storing what hosts report: their misses, their call counts, and the revisions that they run."""

import json
import time
from collections import Counter
from collections.abc import Callable

import sqlalchemy as sa

from tuning_tables import KNOWN_LIMITS
from tuning_tables.misses import Miss, ranked
from tuning_tables.ops import TUNABLE_OPS

from ..errors import RefusalError
from ..schemas import Host, Report
from .database import Database
from .schema import hosts, misses, totals

_KEPT_SECONDS = 30 * 86400
_KEYS_AT_ONCE = 500


class ReportStore:
    def __init__(self, database: Database, max_misses: int, max_hosts: int) -> None:
        self._database, self._max_misses, self._max_hosts = database, max_misses, max_hosts
        self._next_purge = 0.0

    def add(self, report: Report, is_cured: Callable[[Miss], bool] = lambda _: False) -> bool:
        """Store a report, or return False if it was stored before. Cured misses are dropped when room runs out."""
        now = time.time()
        with self._database.writing("reports") as connection:
            if report.host is not None and not self._note_host(connection, report, now):
                return False
            self._add_totals(connection, report)
            refused = self._add_misses(connection, report, now, is_cured)
        if refused:
            raise RefusalError(
                422,
                f"{len(refused)} new misses are past the limit of {self._max_misses} distinct ones; "
                "the rest was counted",
                {"X-Calls-Dropped": str(sum(miss.count for miss in refused))},
            )
        return True

    def misses(self) -> list[Miss]:
        """Return the stored misses, costliest first."""
        query = sa.select(misses.c.miss).where(misses.c.last_seen > time.time() - _KEPT_SECONDS)
        with self._database.engine.connect() as connection:
            return ranked(map(Miss.model_validate, connection.scalars(query)))

    def hosts(self, since: float = 0) -> list[Host]:
        with self._database.engine.connect() as connection:
            rows = connection.execute(hosts.select().where(hosts.c.last_seen >= since).order_by(hosts.c.id))
            return [Host(**row.state, id=row.id, last_seen=row.last_seen) for row in rows]

    def totals(self) -> dict[tuple[str, str, str], float]:
        """Return the number of calls by outcome, device and op."""
        with self._database.engine.connect() as connection:
            return _totals(connection)

    def _note_host(self, connection: sa.Connection, report: Report, now: float) -> bool:
        """Store a host's state, and return whether its report is new."""
        last = connection.scalar(sa.select(hosts.c.sequence).where(hosts.c.id == report.host))
        if last is not None and report.sequence <= last:
            return False
        if last is None and _count(connection, hosts) >= self._max_hosts:
            quietest = sa.select(hosts.c.id).order_by(hosts.c.last_seen).limit(1).scalar_subquery()
            connection.execute(hosts.delete().where(hosts.c.id == quietest))
        record = {"id": report.host, "sequence": report.sequence, "state": report.state.model_dump(), "last_seen": now}
        self._database.upsert(connection, hosts, [record])
        return True

    def _add_totals(self, connection: sa.Connection, report: Report) -> None:
        """Add a report's call counts. They become metric labels, so an unknown device or op counts as "other"."""
        added: Counter[tuple[str, str, str]] = Counter()
        calls = [("hit", each.device, each.op, each.count) for each in report.hits]
        for outcome, device, op, count in calls + [
            ("miss", each.device, each.op, each.count) for each in report.misses
        ]:
            added[outcome, device if device in KNOWN_LIMITS else "other", op if op in TUNABLE_OPS else "other"] += count
        before = _totals(connection) if added else {}
        names = [column.name for column in totals.columns]
        records = [dict(zip(names, (*key, before.get(key, 0.0) + count), strict=True)) for key, count in added.items()]
        self._database.upsert(connection, totals, records)

    def _add_misses(
        self, connection: sa.Connection, report: Report, now: float, is_cured: Callable[[Miss], bool]
    ) -> list[Miss]:
        """Add a report's misses, and return those that there is no room for."""
        arriving = {json.dumps(miss.key): miss for miss in ranked(report.misses)}
        keys = list(arriving)
        known: dict[str, Miss] = {}
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            rows = connection.execute(misses.select().where(misses.c.key.in_(keys[start : start + _KEYS_AT_ONCE])))
            known |= {row.key: Miss.model_validate(row.miss).plus(arriving[row.key]) for row in rows}
        new = [key for key in keys if key not in known]
        if new and _count(connection, misses) + len(new) > self._max_misses and now >= self._next_purge:
            self._next_purge = now + 10  # a full list must refuse quickly
            rows = connection.execute(misses.select())
            old = (
                row for row in rows if row.last_seen < now - _KEPT_SECONDS or is_cured(Miss.model_validate(row.miss))
            )
            if stale := [{"stale": row.key} for row in old if row.key not in known]:
                connection.execute(misses.delete().where(misses.c.key == sa.bindparam("stale")), stale)
        room = max(0, self._max_misses - _count(connection, misses)) if new else 0
        kept = known | {key: arriving[key] for key in new[:room]}
        self._database.upsert(
            connection, misses, [{"key": key, "miss": kept[key].to_json(), "last_seen": now} for key in kept]
        )
        return [arriving[key] for key in new[room:]]


def _count(connection: sa.Connection, table: sa.Table) -> int:
    return connection.scalar(sa.select(sa.func.count()).select_from(table)) or 0


def _totals(connection: sa.Connection) -> dict[tuple[str, str, str], float]:
    return {(row.outcome, row.device, row.op): row.calls for row in connection.execute(totals.select())}
