"""One suite for SQLite and PostgreSQL."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from gemm_dispatch_server.errors import RefusalError
from gemm_dispatch_server.schemas import CHANNELS, Report
from gemm_dispatch_server.storage import Database, ReportStore, SwitchStore, TableStore
from gemm_dispatch_server.storage.database import counter
from gemm_dispatch_server.storage.schema import metadata
from tests.builders import row, table
from tuning_tables import InputError
from tuning_tables.misses import Miss

MINE = ("h100-sxm", "mine")


@pytest.fixture
def replicas(tmp_path, database_url):
    """Two that start together on one database."""
    with ThreadPoolExecutor(2) as pool:
        databases = list(pool.map(lambda _: Database(tmp_path, database_url), range(2)))
    yield databases
    for database in databases:
        database.engine.dispose()


def test_many_that_start_together_on_a_new_file_all_open_it(tmp_path):
    def journal_mode(folder):
        start.wait()
        with (engine := Database(folder).engine).connect() as connection:
            mode = connection.exec_driver_sql("PRAGMA journal_mode").scalar()
        engine.dispose()
        return mode

    start = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(journal_mode, [tmp_path / str(at // 4) for at in range(80)])) == {"wal"}


def version(m):
    return table(row(1, m))


def report(host, sequence, *sizes):
    return Report(
        host=host, sequence=sequence, misses=[Miss(device="h100", op="bf16", m=1, n=n, k=8, count=2) for n in sizes]
    )


def test_migrations_make_the_schema_and_a_later_one_is_refused(replicas, tmp_path, database_url):
    with replicas[0].engine.begin() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InputError, match="later release"):
        Database(tmp_path, database_url)


def restore(schema, tmp_path, database_url):
    """The fixture is a dump of SQLite. PostgreSQL gets its rows, in tables made by the migrations up to it."""
    with closing(sqlite3.connect(tmp_path / "server.sqlite")) as connection:
        connection.executescript((Path(__file__).parents[2] / "fixtures" / f"server_schema_{schema}.sql").read_text())
    if not database_url:
        return
    urls = (f"sqlite:///{tmp_path}/server.sqlite", sa.make_url(database_url).set(drivername="postgresql+psycopg"))
    source, target = (sa.create_engine(url, poolclass=sa.NullPool) for url in urls)
    with source.connect() as dumped, target.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "gemm_dispatch_server.storage:migrations")
        command.upgrade(config, schema)
        for name in metadata.tables.keys() & sa.inspect(dumped).get_table_names():
            stored = sa.Table(name, sa.MetaData(), autoload_with=dumped)
            connection.execute(stored.delete())
            connection.execute(stored.insert(), [each._asdict() for each in dumped.execute(stored.select())])


@pytest.mark.parametrize(("schema", "message"), [("0001", ""), ("0002", "A wider bucket")])
def test_a_database_of_each_stored_schema_opens_whole(tmp_path, database_url, schema, message, monkeypatch):
    restore(schema, tmp_path, database_url)
    monkeypatch.setattr("gemm_dispatch_server.storage.reports._KEPT_SECONDS", 1e10)
    tables, reports = TableStore(database := Database(tmp_path, database_url)), ReportStore(database, 9, 9)
    heads = [tables.moved_since(-1)[channel][MINE] for channel in ("stable", "canary")]
    assert ([tables.table(info) for info in heads], heads[1].message) == ([version(1), version(2)], message)
    earlier = ("", "", "", "h100-sxm", "bf16")
    assert ([info.base for info in heads], SwitchStore(database).get().on) == ([0, 0], True)
    assert (reports.totals(), [host.id for host in reports.hosts()]) == ({earlier: {"misses": 2}}, ["a"])
    reports.add(report("a", 2, 8))
    assert ([miss.count for miss in reports.misses()], tables.publish(version(3))[0].revision) == ([4], 3)
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        assert counter(connection, "names") == 1
    database.engine.dispose()


def test_channels_move_and_revisions_stay(replicas):
    store, other = map(TableStore, replicas)

    def heads():
        return [other.find(*MINE, channel).revision for channel in ("stable", "canary")]

    assert [store.publish(version(m))[1] for m in (1, 2, 2)] == [True, True, False]
    store.publish(version(3), "canary")
    assert heads() == [2, 3]
    store.promote(*MINE, "stable", None)
    store.publish(version(4))
    assert heads() == [4, 4]
    assert [store.rollback(*MINE, "stable").revision for _ in range(3)] == [3, 2, 1]
    for move in (lambda: store.rollback(*MINE, "stable"), lambda: store.promote(*MINE, "stable", 9)):
        with pytest.raises(RefusalError):
            move()
    assert [other.table(info) for info in other.history(*MINE, 10)] == [version(m) for m in (4, 3, 2, 1)]
    assert heads() == [1, 1]


def test_of_publishers_who_saw_one_revision_only_one_wins(replicas):
    seen, _ = TableStore(replicas[0]).publish(version(1))

    def publish(m):
        try:
            return TableStore(replicas[m % 2]).publish(version(m), seen=dict.fromkeys(CHANNELS, seen))[1]
        except RefusalError as refusal:
            return refusal.status

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(publish, range(2, 8))) == [True] + [412] * 5


def test_reports_at_once_lose_no_count_and_a_retry_adds_none(replicas):
    stores = [ReportStore(database, 100, 100) for database in replicas]
    with ThreadPoolExecutor(8) as pool:
        accepted = list(pool.map(lambda at: stores[at % 2].add(report(f"host {at // 2}", 1, 8, 16)), range(80)))
    assert (sum(accepted), [miss.count for miss in stores[0].misses()]) == (40, [80, 80])


def test_a_listing_reads_again_only_the_misses_that_any_replica_has_changed(replicas):
    reader, writer = (ReportStore(database, 100, 100) for database in replicas[:2])
    writer.add(report("a", 1, 8, 16))
    before = {miss.n: miss for miss in reader.misses()}
    writer.add(report("a", 2, 8))
    after = {miss.n: miss for miss in reader.misses()}
    assert (after[8].count, after[16] is before[16]) == (2 * before[8].count, True)


def test_past_the_limit_known_misses_still_count_and_cured_ones_make_room(replicas):
    store = ReportStore(replicas[0], max_misses=2, max_hosts=1)
    store.add(report("a", 1, 8, 16))
    with pytest.raises(RefusalError, match="limit of 2"):
        store.add(report("b", 1, 16, 24))
    ReportStore(replicas[1], 2, 1).add(report("c", 1, 24), lambda miss: miss.n == 8)
    assert ([(miss.n, miss.count) for miss in store.misses()], len(store.hosts())) == ([(16, 4), (24, 2)], 1)


def test_studies_can_be_kept_in_a_database(cli, tmp_path, database_url, monkeypatch):
    import optuna

    from tuner.search.studies import open_database

    monkeypatch.setattr("tuner.measure.gpus.usable_gpus", list)
    url = database_url or f"sqlite:///{tmp_path}/studies"
    command = ("sweep", "--weight", "4096x4096", "--op", "fp8_row", "--m", "16", "--trials", "4", "--storage", url)
    assert "already done" not in cli(*command).out
    assert "already done" in cli(*command).out
    assert max(study.n_trials for study in optuna.get_all_study_summaries(open_database(url))) == 4
