import io
import zipfile

import pytest

from tests.builders import table
from tests.engine_rows import engine_rows, layer
from tuning_tables import codec
from tuning_tables.file_formats.engine_moe import engine_files

URL = "/v1/tables/h100-sxm/mine"


@pytest.mark.parametrize(("engine", "other"), [("vllm", "sglang"), ("sglang", "vllm")])
def test_the_server_offers_an_engines_files_as_a_zip(start, engine, other):
    client, mine = start(), table(*engine_rows(layer(engine)), *engine_rows(layer(engine, n=384))[1:])
    assert client.put(URL, json=codec.to_json(mine)).status_code == 201
    answer, expected = client.get(URL, params={"format": f"{engine}-moe"}), engine_files(mine, engine)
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
    refusal = client.get(URL, params={"format": f"{other}-moe"})
    assert (refusal.status_code, f"no rows for {other}" in refusal.text) == (409, True)
