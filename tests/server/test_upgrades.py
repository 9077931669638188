"""A later release's shipped rows, on a database that users have published to."""

import pytest

from gemm_dispatch_server.storage.schema import revisions
from tests.builders import row, table
from tests.server.uploads import ASKED, put
from tuning_tables import codec, write_table

PATH = "/v1/tables/h100-sxm/shipped"
OLD, NEW, MINE, TRIED = 1.1, 1.2, 1.3, 1.4
FIRST = [row(n=n, speedup=OLD) for n in (16, 32, 48)]
SECOND = [row(n=n, speedup=NEW) for n in (16, 32, 48, 64)]


@pytest.fixture
def release(start, tmp_path, database_url):
    """Starts a server that ships these rows."""

    def release(rows):
        write_table(table(*rows, name="shipped"), tmp_path / "shipped")
        return start(database=database_url)

    return release


def merge(client, new, channel="stable"):
    present = codec.loads(client.get(PATH, params={"channel": channel}).content)
    return put(client, present.with_rows([new]), PATH, params={"channel": channel}).raise_for_status()


def served(client, channel="stable"):
    found = (client.get("/v1/lookup", params=ASKED | {"n": n, "channel": channel}).json() for n in (16, 32, 48, 64))
    return [each["row"] and round(each["row"]["baseline_us"] / 10, 1) for each in found]


def count(client):
    return len(client.get(f"{PATH}/revisions").json())


def test_new_shipped_rows_wait_on_canary_and_meanwhile_fill_stables_gaps(release):
    release(FIRST)
    client = release(SECOND)
    assert (served(client), served(client, "canary")) == ([OLD, OLD, OLD, NEW], [NEW] * 4)
    assert client.get(f"{PATH}/diff").json()["counts"] == {"added": 1, "faster": 3}
    assert "tuner promote --shipped" in client.get("/").text
    assert "lies under the server" in client.get("/", params=ASKED | {"n": 64}).text
    client.post(f"{PATH}/promote").raise_for_status()
    assert (served(client), count(release(SECOND)), count(release(FIRST))) == ([NEW] * 4, 2, 2)


@pytest.mark.parametrize("from_schema_0002", [False, True])
def test_users_rows_and_withdrawals_outlast_two_upgrades(release, from_schema_0002):
    client = release(FIRST)
    put(client, table(FIRST[0], row(n=32, speedup=MINE), name="shipped"), PATH).raise_for_status()
    if from_schema_0002:
        with client.app.state.service.database.writing("tables") as connection:
            connection.execute(revisions.update().values(base=None))
    client = release(SECOND)
    assert (served(client), served(client, "canary")) == ([OLD, MINE, None, NEW], [NEW, MINE, None, NEW])
    client.post(f"{PATH}/promote").raise_for_status()
    assert served(release([row(n=n, speedup=2) for n in (16, 32, 48, 64)]), "canary") == [2, MINE, None, 2]


def test_a_canary_that_was_rolled_back_long_ago_holds_nothing_up(release):
    merge(client := release(FIRST), row(n=16, speedup=TRIED), "canary")
    client.post(f"{PATH}/rollback", json={"channel": "canary"}).raise_for_status()
    assert served(release(SECOND), "canary") == [NEW] * 4


def test_a_waiting_canary_gets_the_new_rows_and_can_be_rolled_back_without_them(release):
    merge(client := release(FIRST), row(n=32, speedup=MINE))
    merge(client, row(n=16, speedup=TRIED), "canary")
    client = release(SECOND)
    assert served(client, "canary") == [TRIED, MINE, NEW, NEW]
    assert count(release(SECOND)) == count(client)
    for expected in ([NEW, MINE, NEW, NEW], [OLD, MINE, OLD, NEW]):
        client.post(f"{PATH}/rollback", json={"channel": "canary"}).raise_for_status()
        assert served(client, "canary") == served(release(SECOND), "canary") == expected


def test_a_push_to_stable_goes_under_a_waiting_upgrade(release):
    release(FIRST)
    merge(client := release(SECOND), row(n=32, speedup=MINE))
    assert (served(client), served(client, "canary")) == ([OLD, MINE, OLD, NEW], [NEW, MINE, NEW, NEW])


def test_a_withdrawn_table_stays_withdrawn(release):
    put(release(FIRST), table(name="shipped"), PATH)
    client = release(SECOND)
    assert served(client) == served(client, "canary") == [None] * 4


def test_a_release_may_start_to_ship_a_name_that_users_have(start, release, tmp_path, database_url):
    put(release(FIRST), table(row(n=80, speedup=MINE)))
    write_table(table(row(n=80), row(n=96)), tmp_path / "shipped")
    write_table(table(row(n=112), name="fresh"), tmp_path / "shipped")
    client = start(database=database_url)
    rows = client.get("/v1/tables/h100/mine?channel=canary").json()["rows"]
    assert [(each["n"], each["baseline_us"]) for each in rows] == [(80, 13), (96, 12.5)]
    assert [each["channels"] for each in client.get("/v1/tables/h100/fresh/revisions").json()] == [["canary"]]
    assert client.get("/v1/lookup", params=ASKED | {"n": 112}).json()["table"] == "fresh"
