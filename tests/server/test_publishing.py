"""Reviewing a push or a promotion in the engines' terms, and refusing a harmful one."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gemm_dispatch_server import Settings
from tests.builders import raced, row, table
from tests.server.uploads import MINE, put
from tuning_tables import write_table
from tuning_tables.files import user_tables_dir

CANARY, FORCED = {"channel": "canary"}, {"force": True}
GOOD = raced(vllm=30, sglang=30)


@pytest.fixture
def client(start, database_url):
    return start(database=database_url)


def engines(difference):
    return {name: difference["engines"][name]["counts"] for name in ("vllm", "sglang")}


def dated(found, date):
    return replace(found, origin=found.origin.model_copy(update={"date": date}))


def test_a_change_of_only_the_engines_times_is_told_and_refused(client, cli, tmp_path):
    old, new = table(GOOD), table(raced(vllm=9, sglang=30))
    put(client, old)
    for query in ({}, CANARY):
        refused = put(client, new, params=query)
        assert refused.status_code == 409
        assert "make vllm slower in 1 of its ranges" in refused.text and "N=512 K=256 M=1..64 is lost" in refused.text
    assert put(client, new, params=CANARY | FORCED).status_code == 201

    served = client.get(f"{MINE}/diff").json()
    assert (engines(served), served["counts"]) == ({"vllm": {"lost": 1}, "sglang": {}}, {"retimed": 1})
    files = [write_table(each, tmp_path / name) for name, each in (("old", old), ("new", new))]
    assert json.loads(cli("diff", *files, "--json").out) == served
    assert "vllm: 1 range of M lost." in cli("diff", *files).out

    assert [client.post(f"{MINE}/promote", json=body).status_code for body in ({}, FORCED)] == [409, 200]
    assert client.post(f"{MINE}/rollback").json()["revision"] == 1


@pytest.mark.parametrize(("date", "kind", "status"), [("2026-06-01", "slower", 409), ("2025-06-01", "unused", 201)])
def test_a_new_table_is_judged_against_the_tables_beside_it(client, date, kind, status):
    put(client, table(GOOD, name="other"), "/v1/tables/h100/other")
    twice_as_slow = table(dated(replace(GOOD, time_us=20.0), date))
    assert put(client, twice_as_slow, params=CANARY).status_code == status
    put(client, twice_as_slow, params=CANARY | FORCED)
    found = client.get(f"{MINE}/diff").json()
    assert engines(found) == {"vllm": {kind: 1}, "sglang": {kind: 1}}
    (change,) = found["engines"]["vllm"]["changes"]
    hidden = (1.0, "h100-sxm/other serves in its place")
    assert (change["ratio"], change["why"]) == ((0.5, "") if kind == "slower" else hidden)


def test_the_command_reviews_files_among_the_users_other_tables(cli, tmp_path):
    write_table(table(GOOD, name="other"), user_tables_dir())
    files = [write_table(table(*rows), tmp_path / str(len(rows))) for rows in ([], [replace(GOOD, time_us=20.0)])]
    assert engines(json.loads(cli("diff", *files, "--json").out)) == {"vllm": {"slower": 1}, "sglang": {"slower": 1}}


def test_a_cached_review_follows_the_other_tables(client):
    put(client, table(GOOD), params=CANARY)
    assert engines(client.get(f"{MINE}/diff").json())["vllm"] == {"gained": 1}
    put(client, table(dated(GOOD, "2026-06-01"), name="other"), "/v1/tables/h100/other")
    assert engines(client.get(f"{MINE}/diff").json())["vllm"] == {"unused": 1}


def test_a_waiting_canary_is_displaced_only_by_force(client):
    first, waiting, further = row(1, 8), row(9, 16), row(17, 32)
    put(client, table(first)), put(client, table(first, waiting), params=CANARY | {"publisher": "ada"})
    for query in ({}, CANARY):
        refused = put(client, table(first, further), params=query)
        assert (refused.status_code, "displace revision 2 by ada" in refused.text) == (409, True)
    assert client.post(f"{MINE}/promote", json=CANARY | {"revision": 1}).status_code == 409
    assert put(client, table(first, waiting, further), params=CANARY).status_code == 201  # as a merge makes it
    assert client.post(f"{MINE}/promote", json={"revision": 2}).json()["channels"] == ["stable"]
    assert put(client, table(first), params=FORCED).json()["channels"] == ["stable", "canary"]


@pytest.mark.parametrize(("state", "status"), [({}, 409), ({"engine": "vllm"}, 201), ({"channel": "canary"}, 201)])
def test_rows_that_hosts_of_the_last_release_cannot_use_wait_for_their_upgrade(client, state, status):
    put(client, table(row(op="fp8_row_fast", rivals_us={"vllm": 30.0})))
    client.post("/v1/misses", json={"host": "a", "state": {"devices": ["h100"]} | state})
    answer = put(client, table(GOOD))
    assert (answer.status_code, "release 0.2.0" in answer.text) == (status, status == 409)


def test_publishers_at_once_never_see_a_canary_that_is_not_there(client):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda m: put(client, table(row(1, m))).status_code, range(1, 17))) == {201}


def test_a_withdrawal_is_never_held_up_but_an_empty_upload_is(client):
    put(client, table(GOOD))
    assert [put(client, table(), params=query).status_code for query in ({}, {"message": "Withdrawn"})] == [409, 201]


@pytest.mark.parametrize(
    ("address", "given", "private"),
    [
        ("127.0.0.1", {"token": "a"}, False),
        ("::1", {"token": "a"}, False),
        ("0.0.0.0", {"token": "a"}, True),
        ("::", {"host_token": "a"}, True),
        ("0.0.0.0", {}, False),
        ("0.0.0.0", {"token": "a", "private_reads": False}, False),
        ("127.0.0.1", {"token": "a", "private_reads": True}, True),
    ],
)
def test_reads_are_private_by_default_beyond_loopback(tmp_path, address, given, private):
    assert Settings(data=tmp_path, **given).listening_on(address).private_reads is private


@pytest.mark.parametrize(("flags", "status"), [([], 401), (["--public-reads"], 200)])
def test_the_command_applies_that_default_to_the_address_that_it_is_bound_to(cli, tmp_path, monkeypatch, flags, status):
    """The socket is a stand-in, so that nothing listens beyond loopback."""
    from unittest.mock import Mock

    from fastapi.testclient import TestClient

    apps = []
    monkeypatch.setenv("TUNER_TOKEN", "a")
    monkeypatch.setattr("gemm_dispatch_server.upgrades.SHIPPED_TABLES", tmp_path)
    monkeypatch.setattr("socket.create_server", lambda address, **_: Mock(getsockname=lambda: address))
    monkeypatch.setattr("uvicorn.Server.run", lambda server, _: apps.append(server.config.app))
    said = cli("serve", "--data", tmp_path, "--host", "0.0.0.0", *flags).err
    client = TestClient(apps[0])
    assert [client.get(path).status_code for path in ("/v1/hosts", "/metrics", "/healthz")] == [status, status, 200]
    assert ("Reading needs a token" in said) == (status == 401)
    apps[0].state.service.close()
