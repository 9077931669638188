"""Storing what hosts report: their misses, their call counts, and the revisions that they run."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import sqlalchemy as sa

from tuning_tables import KNOWN_LIMITS
from tuning_tables.keys import ENGINES
from tuning_tables.misses import Miss, ranked
from tuning_tables.ops import TUNABLE_OPS
from tuning_tables.traffic import METRICS

from ..errors import RefusalError
from ..schemas import Hits, Host, Report
from .database import Database
from .schema import hosts, misses, totals, traffic

_KEPT_SECONDS = 30 * 86400
_KEYS_AT_ONCE = 500
MAX_MODELS = 500
_ByOp = dict[tuple[str, str], Counter[str]]
"""Hits, misses and saved seconds, by device and op."""


class Labels(NamedTuple):
    """What calls are counted by. A label is empty if the report did not give it."""

    model: str
    engine: str
    channel: str
    device: str
    op: str


class _ReadMiss(NamedTuple):
    """A stored miss as `ranked` uses it, with the two properties that it would otherwise work out on every request."""

    miss: Miss
    key: tuple[object, ...]
    cost_us: float

    @classmethod
    def of(cls, miss: Miss) -> "_ReadMiss":
        return cls(miss, miss.key, miss.cost_us)

    def plus(self, other: "_ReadMiss") -> "_ReadMiss":
        return self.of(self.miss.plus(other.miss))


class ReportStore:
    def __init__(self, database: Database, max_misses: int, max_hosts: int) -> None:
        self._database, self._max_misses, self._max_hosts = database, max_misses, max_hosts
        self._next_purge = 0.0
        self._read: dict[str, _ReadMiss] = {}
        """The misses of the last listing, by their stored JSON. Only those that have changed are parsed again."""

    def add(self, report: Report, is_cured: Callable[[Miss], bool] = lambda _: False) -> bool:
        """Store a report, or return False if it was stored before. Cured misses are dropped when room runs out."""
        now, added = time.time(), _by_op(report)
        overall: Counter[str] = sum(added.values(), Counter())
        with self._database.writing("reports") as connection:
            if report.host is not None and not self._note_host(connection, report, overall, now):
                return False
            self._add_totals(connection, report, added)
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
        query = sa.select(sa.cast(misses.c.miss, sa.Text)).where(misses.c.last_seen > time.time() - _KEPT_SECONDS)
        with self._database.engine.connect() as connection:
            texts = connection.scalars(query).all()
        known = self._read
        read = [known.get(text) or _ReadMiss.of(Miss.model_validate(json.loads(text))) for text in texts]
        self._read = dict(zip(texts, read, strict=True))
        return [each.miss for each in ranked(read)]  # an earlier release may have stored one under two keys

    def hosts(self, since: float = 0) -> list[Host]:
        with self._database.engine.connect() as connection:
            rows = connection.execute(hosts.select().where(hosts.c.last_seen >= since).order_by(hosts.c.id))
            return [Host(**row.state, id=row.id, last_seen=row.last_seen) for row in rows]

    def totals(self) -> dict[Labels, Counter[str]]:
        """Return the hits, misses and saved seconds so far. Those that schema 0002 stored have only a device and op."""
        found: dict[Labels, Counter[str]] = defaultdict(Counter)
        with self._database.engine.connect() as connection:
            for row in connection.execute(totals.select()):
                found[Labels("", "", "", row.device, row.op)]["hits" if row.outcome == "hit" else "misses"] += row.calls
            for row in connection.execute(traffic.select()):
                found[_labels(row)].update({count: row._mapping[count] for count in METRICS})
        return dict(found)

    def _note_host(self, connection: sa.Connection, report: Report, added: Counter[str], now: float) -> bool:
        """Store a host's state with its counts under its present revisions, and return whether its report is new."""
        last = connection.execute(hosts.select().where(hosts.c.id == report.host)).first()
        if last is not None and report.sequence <= last.sequence:
            return False
        if last is None and _count(connection, hosts) >= self._max_hosts:
            quietest = sa.select(hosts.c.id).order_by(hosts.c.last_seen).limit(1).scalar_subquery()
            connection.execute(hosts.delete().where(hosts.c.id == quietest))
        state = report.state.model_dump()
        if last is None or last.state["revisions"] == state["revisions"]:  # or these calls may be of either
            state |= {count: added[count] + (last.state.get(count, 0) if last else 0) for count in METRICS}
        record = {"id": report.host, "sequence": report.sequence, "state": state, "last_seen": now}
        self._database.upsert(connection, hosts, [record])
        return True

    def _add_totals(self, connection: sa.Connection, report: Report, added: _ByOp) -> None:
        """Add a report's counts. Each label's values are limited, and any other value counts as "other"."""
        if not added:
            return
        state = report.state
        model, engine = state.model, (state.engine or "") if state.engine in (None, "", *ENGINES) else "other"
        is_known = connection.scalar(sa.select(sa.exists().where(traffic.c.model == model)))
        if (
            not is_known
            and (connection.scalar(sa.select(sa.func.count(traffic.c.model.distinct()))) or 0) >= MAX_MODELS
        ):
            model = "other"
        own = {"model": model, "engine": engine, "channel": state.channel if report.host else ""}
        before = {(row.device, row.op): row._mapping for row in connection.execute(traffic.select().filter_by(**own))}
        records = [
            own
            | {"device": device, "op": op}
            | {count: counts[count] + (before[device, op][count] if (device, op) in before else 0) for count in METRICS}
            for (device, op), counts in added.items()
        ]
        self._database.upsert(connection, traffic, records)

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


def _labels(row: "sa.Row[Any]") -> Labels:
    return Labels(*(row._mapping[label] for label in Labels._fields))


def _by_op(report: Report) -> _ByOp:
    added: _ByOp = defaultdict(Counter)
    counted: list[tuple[Hits | Miss, dict[str, float]]] = [(each, {"misses": each.count}) for each in report.misses]
    counted += [(each, {"hits": each.count, "saved_seconds": each.saved_seconds}) for each in report.hits]
    for each, counts in counted:
        device, op = each.device if each.device in KNOWN_LIMITS else "other", each.op
        added[device, op if op in TUNABLE_OPS else "other"].update(counts)
    return added
