"""Uploading and downloading tables."""

import io
import zipfile

import pytest

from tests.builders import row, sm90, table
from tests.engine_rows import engine_rows, layer
from tests.server.uploads import MINE, put
from tuning_tables import codec
from tuning_tables.file_formats import import_tables
from tuning_tables.file_formats.engine_moe import engine_files


def test_an_upload_comes_back_in_every_format(start, tmp_path):
    client, mine = start(), table(row())
    assert [put(client, mine).status_code for _ in range(2)] == [201, 200]
    assert client.get("/v1/tables/H100/mine").text == codec.dumps(mine)
    for format in ("csv", "parquet", "mojo"):
        (tmp_path / "file").write_bytes(client.get(MINE, params={"format": format}).content)
        assert import_tables(tmp_path / "file").tables[0].rows[0].config == sm90()
    second = client.get("/v1/tables", params={"limit": 1, "offset": 1, "device": "h100"})
    assert ([each["name"] for each in second.json()], second.headers["X-Total-Count"]) == (["shipped"], "2")


def test_etags_make_polling_cheap_and_stop_overwrites(start):
    client = start()
    tag = put(client, table(row()), headers={"If-None-Match": "*"}).headers["ETag"]
    polls = [(path, {"If-None-Match": client.get(path).headers["ETag"]}) for path in (MINE, "/v1/tables")]
    assert [client.get(path, headers=known).status_code for path, known in polls] == [304, 304]
    assert [put(client, table(row(1, m)), headers={"If-Match": tag}).status_code for m in (8, 9)] == [201, 412]
    assert put(client, table(row()), headers={"If-None-Match": "*"}).status_code == 412
    assert [client.get(path, headers=known).status_code for path, known in polls] == [200, 200]
    assert client.get(f"{MINE}/diff?from=1&to=2").json()["counts"] == {"removed": 1}


def test_an_etag_that_a_proxy_has_marked_still_matches(start):
    client = start()
    marked = put(client, table(row())).headers["ETag"][:-1] + '-gzip"'
    assert [put(client, table(row(1, m)), headers={"If-Match": marked}).status_code for m in (8, 9)] == [201, 412]


@pytest.mark.parametrize(("engine", "other"), [("vllm", "sglang"), ("sglang", "vllm")])
def test_the_server_offers_an_engines_files_as_a_zip(start, engine, other):
    client, mine = start(), table(*engine_rows(layer(engine)), *engine_rows(layer(engine, n=384))[1:])
    assert client.put(MINE, json=codec.to_json(mine)).status_code == 201
    answer, expected = client.get(MINE, params={"format": f"{engine}-moe"}), engine_files(mine, engine)
    assert answer.headers["Content-Disposition"] == f'attachment; filename="mine.{engine}-moe.zip"'
    assert answer.headers["X-Rows-Left-Out"] == "1"
    with zipfile.ZipFile(io.BytesIO(answer.content)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    readme = files.pop("README.txt").decode()
    assert files == expected.files
    assert expected.variable in readme
    assert ("hides" in readme, "M=1 has no row" in readme) == (engine == "sglang", True)

    page = client.get("/tables/h100-sxm/mine").text
    assert (f"format={engine}-moe" in page, f"format={other}-moe" in page) == (True, False)
    refusal = client.get(MINE, params={"format": f"{other}-moe"})
    assert (refusal.status_code, f"no rows for {other}" in refusal.text) == (409, True)
