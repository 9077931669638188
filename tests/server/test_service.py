"""Revisions that cannot be read."""

import zlib

from gemm_dispatch_server.storage.schema import revisions
from tests.builders import row, table
from tests.server.uploads import ASKED, MINE, put
from tuning_tables import codec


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
