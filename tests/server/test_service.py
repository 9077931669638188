"""Shipped tables, and revisions that cannot be read."""

import zlib

from gemm_dispatch_server.storage.schema import revisions
from tests.builders import row, table
from tests.server.uploads import ASKED, MINE, put
from tuning_tables import codec, write_table


def test_a_shipped_table_follows_the_release_until_somebody_publishes_it(start, tmp_path):
    path = "/v1/tables/h100-sxm/shipped"
    start()
    write_table(table(row(n=72), name="shipped"), tmp_path / "shipped")
    put(client := start(), table(name="shipped"), path)
    assert [each["shipped"] for each in client.get(f"{path}/revisions").json()] == [False, True, True]
    write_table(table(row(n=80), name="shipped"), tmp_path / "shipped")
    assert start().get(path).json()["rows"] == []


def test_a_revision_that_cannot_be_read_costs_only_itself_and_can_be_rolled_back(start):
    client = start()
    put(client, table(row(1, 8))), put(client, table(row(1, 16)))
    later = zlib.compress(codec.dumps(table(row())).replace('"format": 1', '"format": 2').encode())
    with client.app.state.service.database.writing("tables") as connection:
        connection.execute(revisions.update().where(revisions.c.revision == 2).values(content=later))
    client = start()
    assert (client.get("/").status_code, client.get("/v1/lookup", params=ASKED).json()["status"]) == (200, "miss")
    assert client.get("/v1/lookup", params=ASKED | {"n": 64}).json()["table"] == "shipped"
    assert client.post(f"{MINE}/rollback").status_code == 200
    assert client.get("/v1/lookup", params=ASKED).json()["row"]["m"] == 8
