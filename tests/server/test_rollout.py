"""What an operator is told about revisions, hosts and the database."""

import json
from dataclasses import replace

import pytest
import sqlalchemy as sa

from gemm_dispatch_server import Settings
from gemm_dispatch_server.storage.schema import channels
from tests.builders import H100, row, sm90, table
from tests.server.uploads import ASKED, MINE
from tests.serving import TOKEN
from tuning_tables import Row, codec, write_table
from tuning_tables.diff import header_changes


@pytest.fixture
def client(start, database_url):
    return start(database=database_url)


def put(client, content, **query):
    return client.put(f"/v1/tables/{content.device}/{content.name}", content=codec.dumps(content), params=query)


def test_a_diff_is_by_default_what_promoting_changes_and_starts_with_the_worst(client):
    put(client, table(*(row(n=n) for n in (16, 32, 48, 64))))
    put(
        client, table(row(n=16, speedup=2), row(n=48, speedup=1), row(n=64, speedup=0.5), opt_in=True), channel="canary"
    )
    found = client.get(f"{MINE}/diff").json()
    kinds = [(each["kind"], each["n"]) for each in found["changes"]]
    assert kinds == [("slower", 64), ("slower", 48), ("removed", 32), ("faster", 16)]
    assert found["header"] == ["opt_in was False, and is True"]


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"shapes": ((16, 32),)}, "list of shapes was empty, and is 16x32"),
        ({"limits": H100.model_copy(update={"sm_count": 66})}, "limits.sm_count was 132, and is 66"),
        ({"extra": {"engine": "x"}}, "engine was None, and is x"),
        ({"rows": (row(kind="replayed"),)}, "count of replayed rows was 0, and is 1"),
        ({"foreign_rows": ()}, "rows from a later release differ: 1 go, and 0 come"),
    ],
)
def test_each_setting_of_a_table_is_compared(change, told):
    stored = codec.to_json(table(row()))
    old = codec.from_json(stored | {"rows": [*stored["rows"], row().to_json() | {"op": "later"}]})
    assert header_changes(old, replace(old, **change)) == [told]


def test_the_command_tells_configs_apart_that_have_one_summary(cli, tmp_path):
    sides = (table(row(config=sm90(prefetch_bytes=size), speedup=speedup)) for size, speedup in ((0, 2), (4096, 1)))
    out = cli("diff", *(write_table(side, tmp_path / str(at)) for at, side in enumerate(sides))).out
    assert "prefetch_bytes=0" in out and "prefetch_bytes=4096" in out


def test_a_host_that_borrows_a_table_can_be_behind(client):
    put(client, table(row(1, 8))), put(client, table(row(1, 16), opt_in=True))
    for device, shipped, mine in (("h100-nvl", 1, 2), ("h100-pcie", 1, 1), ("l40s", 9, 1), ("x1", 9, 2), ("cpu", 9, 1)):
        state = {"devices": [device], "revisions": {"h100-sxm/shipped": shipped, "h100-sxm/mine": mine}}
        client.post("/v1/misses", json={"host": device, "state": state})
    behind = {host["id"]: host["behind"] for host in client.get("/v1/hosts").json() if host["behind"]}
    assert behind == {"h100-pcie": ["h100-sxm/mine"], "x1": ["h100-sxm/shipped"]}
    assert "gemm_dispatch_hosts_behind 2.0" in client.get("/metrics").text


def test_a_device_that_only_a_table_describes_is_served_and_borrows(client):
    put(client, table(row(), device="x1", limits=H100))
    reasons = [client.get("/v1/lookup", params=ASKED | {"device": "x1", "n": n}).json()["reason"] for n in (512, 64)]
    assert [reason.split()[0] for reason in reasons] == ["mine", "shipped"]


def test_a_borrowed_row_is_judged_under_the_limits_of_the_gpu_that_asks(client):
    put(client, table(row(config=sm90(num_pipeline_stages=8))))
    put(client, table(device="x1", limits=H100.model_copy(update={"shared_bytes": 64 << 10})))
    answers = [client.get("/v1/lookup", params=ASKED | {"device": device}).json() for device in ("h100", "x1")]
    assert ([each["status"] for each in answers], "cannot run" in answers[1]["reason"]) == (["hit", "miss"], True)


def test_a_revision_says_who_published_it_and_why(client):
    put(client, table(row(1, 8)), message="Für den neuen Treiber", publisher="ada"), put(client, table(row(1, 16)))
    assert put(client, table(row()), message="\x9b2J").status_code == 422
    history = [(each["publisher"], each["message"]) for each in client.get(f"{MINE}/revisions").json()]
    assert history == [("testclient", ""), ("ada", "Für den neuen Treiber")]


def test_misses_with_unknown_dimensions_stay_apart_and_whole(client):
    put(client, table(row()))
    sent = [{"later_rank": 8}, {"later_rank": 16, "later_gate": "silu"}, {"later_rank": 8}, {}]
    for dims in sent:
        client.post("/v1/misses", json=[ASKED | dims])
    listed = client.get("/v1/misses").json()
    found = [(each["count"], each["later_rank"], each.get("later_gate"), each["cure"]) for each in listed]
    assert found == [(2, 8, None, None), (1, 16, "silu", None)]
    assert client.get("/v1/lookup", params=ASKED | {"dims": "later_rank=8"}).json()["status"] == "miss"


def test_control_characters_reach_no_terminal(client, cli, tmp_path):
    miss = ASKED | {"op": "a\x9b2J", "reason": "b\x9d0;x\x9c", "curable": False}
    client.post("/v1/misses", json={"host": "c\x9b", "state": {"name": "d\x9b"}, "misses": [miss]})
    (path := tmp_path / "misses").write_text(json.dumps(miss))
    shown = [client.get(route).text for route in ("/", "/v1/misses", "/v1/hosts")]
    shown += [cli("misses", path).out, cli("misses", path, "--json").out, cli("sweep", "--shapes", path).err]
    assert all(text and not {"\x9b", "\x9c", "\x9d"} & set(text) for text in shown)


def test_a_read_only_database_is_named_and_still_serves(client, caplog):
    engine = client.app.state.service.database.engine

    @sa.event.listens_for(engine, "begin")
    def read_only(connection):
        connection.exec_driver_sql("PRAGMA query_only=ON" if engine.name == "sqlite" else "SET TRANSACTION READ ONLY")

    for answer in (client.get("/healthz"), put(client, table(row()))):
        assert (answer.status_code, "readonly" in answer.json()["detail"].replace("-", "")) == (503, True)
    assert "readonly" in caplog.text.replace("-", "")
    assert client.get("/v1/lookup", params=ASKED | {"n": 64}).json()["status"] == "hit"


def test_a_put_does_no_work_for_the_other_tables(client, monkeypatch):
    work, key = [], Row.key.fget
    monkeypatch.setattr(Row, "key", property(lambda self: work.append("row") or key(self)))
    service = client.app.state.service
    service._stopped.set()  # its polling would be counted
    sa.event.listen(service.database.engine, "before_cursor_execute", lambda *_: work.append("query"))
    costs = []
    for number in range(30):
        work.clear()
        put(client, table(row(), name=f"table{number}"))
        costs.append((work.count("row"), work.count("query")))
    assert costs[-1] == costs[1]


def test_a_replica_follows_every_move_and_keeps_only_what_a_channel_has(start, database_url):
    writer, reader = start(database=database_url), start(database=database_url)
    service = reader.app.state.service

    def served():
        service.refresh()
        asked = (ASKED | {"channel": channel} for channel in ("stable", "canary"))
        return [reader.get("/v1/lookup", params=each).json()["row"]["m"] for each in asked]

    put(writer, table(row(1, 8))), put(writer, table(row(1, 16)), channel="canary")
    assert served() == [8, 16]
    writer.post(f"{MINE}/promote")
    assert (served(), len(service._loaded.rows_of(row().key))) == ([16, 16], 1)
    with service.database.writing("tables") as connection:  # a rollback, as a replica of the first schema writes it
        connection.execute(channels.update().where(channels.c.name == "mine").values(trail=[1], generation=None))
    assert served() == [8, 8]


def test_the_limit_on_tables_counts_each_once(client, monkeypatch):
    monkeypatch.setattr("gemm_dispatch_server.storage.tables.MAX_TABLES", 3)
    put(client, table(row(1, 8))), put(client, table(row(1, 16)), channel="canary")
    assert [put(client, table(name=name)).status_code for name in "ab"] == [201, 422]


def test_a_table_past_the_limit_on_uploads_opens_if_it_is_stored(start, monkeypatch):
    put(start(), mine := table(row(1, 8), row(9, 16)))
    monkeypatch.setattr("gemm_dispatch_server.service.MAX_TABLE_ROWS", 1)
    client = start()
    assert "more rows than the limit of 1" in put(client, mine).json()["detail"]
    assert client.get("/v1/lookup", params=ASKED).json()["status"] == "hit"


def test_workers_read_the_settings_that_they_were_started_with(monkeypatch, tmp_path):
    monkeypatch.setenv("TUNER_TOKEN", f" {TOKEN}\n")
    monkeypatch.setenv("TUNER_DATABASE", "postgresql://overruled")
    settings = Settings(data=tmp_path, database=None, private_reads=True, max_hosts=7)
    for name, value in settings.to_environment().items():
        monkeypatch.setenv(name, value)
    assert (Settings(), settings.token.get_secret_value()) == (settings, TOKEN)


def test_a_long_table_is_shown_whole(cli, tmp_path):
    lines = cli("show", write_table(table(*(row(n=16 * at) for at in range(1, 301))), tmp_path)).out.splitlines()
    assert (len(lines), lines[-1].split()[:4]) == (302, ["fp8_row", "4800", "256", "1..64"])
