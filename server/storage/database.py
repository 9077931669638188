"""Opening the database, and the transactions that write to it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa
from filelock import FileLock
from sqlalchemy.exc import ArgumentError, DBAPIError

from tuning_tables import InputError

from .schema import counters

SCHEMA_REVISION = "0003"
_MIGRATION_LOCK = 0x67656D6D


class Database:
    """An open database, migrated to this release's schema."""

    def __init__(self, data: Path, url: str | None = None) -> None:
        try:
            self.engine = _postgres(url) if url else _sqlite(data)
            self._migrate()
        except DBAPIError as error:
            raise InputError(f"the database cannot be opened: {str(error.orig).strip().splitlines()[0]}") from None
        self._writer = threading.Lock()

    @contextmanager
    def writing(self, subject: Literal["tables", "reports"]) -> Iterator[sa.Connection]:
        """Open a write transaction. It first increments the subject's counter, so that its writers take turns."""
        with self._writer, self.engine.begin() as connection:
            count_one(connection, subject)
            yield connection

    def generation(self) -> int:
        """Return a number that grows with each change to tables or channels."""
        with self.engine.connect() as connection:
            return counter(connection, "tables")

    def check_writable(self) -> None:
        """Raise if the database is read-only, by running a write that matches no row."""
        with self.engine.connect() as connection:
            connection.execute(counters.update().where(sa.false()).values(value=0))

    def upsert(self, connection: sa.Connection, table: sa.Table, records: Sequence[Mapping[str, Any]]) -> None:
        if not records:
            return
        insert: Any
        if self.engine.name == "sqlite":
            from sqlalchemy.dialects.sqlite import insert
        else:
            from sqlalchemy.dialects.postgresql import insert
        statement = insert(table)
        others = {column.name: statement.excluded[column.name] for column in table.columns if not column.primary_key}
        connection.execute(
            statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=others), records
        )

    def _migrate(self) -> None:
        with self.engine.begin() as connection:
            if self.engine.name == "sqlite":
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            known = sa.inspect(connection).has_table("alembic_version")
            found = connection.scalar(sa.text("SELECT version_num FROM alembic_version")) if known else None
            if found and (not found.isdecimal() or found > SCHEMA_REVISION):
                raise InputError(f"the database's schema ({found}) is another program's, or from a later release")
            if found != SCHEMA_REVISION:
                from alembic import command
                from alembic.config import Config

                config = Config(attributes={"connection": connection})
                config.set_main_option(
                    "script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%")
                )
                command.upgrade(config, "head")


def counter(connection: sa.Connection, name: str) -> int:
    return int(connection.scalar(sa.select(counters.c.value).where(counters.c.name == name)) or 0)


def count_one(connection: sa.Connection, name: str) -> None:
    connection.execute(counters.update().where(counters.c.name == name).values(value=counters.c.value + 1))


def _sqlite(data: Path) -> sa.Engine:
    data.mkdir(parents=True, exist_ok=True)
    url = sa.URL.create("sqlite", database=str(data / "server.sqlite"))
    engine = sa.create_engine(url, connect_args={"timeout": 60}, max_overflow=-1, hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def durably(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA synchronous=FULL")

    # The file remembers its mode. SQLite refuses at once, with no wait, one of two that switch it together.
    with FileLock(data / ".server.lock"), engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode=WAL")
    return engine


def _postgres(text: str) -> sa.Engine:
    try:
        url = sa.make_url(text)
        if url.get_backend_name() not in ("postgres", "postgresql"):
            raise ValueError
        url = url if "+" in url.drivername else url.set(drivername="postgresql+psycopg")
        return sa.create_engine(url, pool_pre_ping=True, hide_parameters=True, connect_args={"connect_timeout": 10})
    except (ArgumentError, ValueError):
        raise InputError("--database must be a URL such as postgresql://user@host/name") from None
    except ImportError:
        raise InputError("PostgreSQL needs a driver: pip install 'gemm-dispatch[postgres]'") from None
