"""Real servers and hosts of this release and of 0.2.0, in each direction. The older code comes from git."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.builders import row, table
from tests.serving import HOST_TOKEN, TOKEN, running_server
from tests.waiting import wait_until
from tuning_tables import read_table, write_table
from tuning_tables.files import SHIPPED_TABLES
from tuning_tables.misses import Miss
from tuning_tables.remote import Client

ROOT, RELEASE = Path(__file__).parents[2], "fee7050"
TUNER = (sys.executable, "-P", "-m", "tuner")
USERS_ROW = row(n=528, op="bf16")
HOST = """
import json, sys, dispatch
found = {}
for engine in ("vllm", "sglang"):
    dispatch.configure(rival=engine)
    asked = json.load(open(sys.argv[1]))
    found[engine] = [at for at, (*sizes, dims) in enumerate(asked) if dispatch.lookup(*sizes, "h100", **dims).hit]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The variables under which a Python runs release 0.2.0."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("needs the git history")
    subprocess.run(["tar", "-x", "-C", folder := tmp_path_factory.mktemp("old")], input=archive.stdout, check=True)
    (folder / "gemm_dispatch_server").symlink_to("server")
    return {"PYTHONPATH": str(folder)}


@pytest.fixture
def hits(tmp_path):
    """Gives the calls that a new host process hits in each engine: one for each row of two tables, and a user's."""
    names = ("qwen3_32b_fp8", "qwen3_32b_fusion")
    rows = [each for name in names for each in read_table(SHIPPED_TABLES / "h100-sxm" / f"{name}.json").rows]
    asked = [[each.m_min, each.n, each.k, each.op, dict(each.weight.dims)] for each in (USERS_ROW, *rows)]
    (path := tmp_path / "asked.json").write_text(json.dumps(asked))

    def hits(url="", **variables):
        settings = {"DISPATCH_TABLES": url, "DISPATCH_TOKEN": HOST_TOKEN, "DISPATCH_STARTUP_SECONDS": "120"}
        settings["DISPATCH_CACHE_DIR"] = str(tmp_path / f"cache{len(list(tmp_path.iterdir()))}")
        printed = subprocess.check_output(
            [sys.executable, "-P", "-c", HOST, path], env=os.environ | settings | variables
        )
        return {(engine, at) for engine, found in json.loads(printed).items() for at in found}

    return hits


def test_neither_order_of_upgrading_loses_a_hit(old, hits, tmp_path, database_url, cli, monkeypatch):
    monkeypatch.setenv("TUNER_TOKEN", TOKEN)
    flags, users = ("--database", database_url) if database_url else (), {("vllm", 0), ("sglang", 0)}
    alone = hits()
    with running_server(tmp_path / "data", *flags, program=(*TUNER, "serve"), **old) as server:
        assert "base" not in httpx.get(f"{server.url}/v1/tables").json()[0]
        for name in ("qwen3_32b_fp8", "qwen3_32b_fusion"):
            assert cli("push", write_table(table(USERS_ROW, name=name), tmp_path), "--server", server.url).status == 0
        before = hits(server.url, **old)
        assert hits(server.url) >= alone | users
        miss = Miss(device="h100", op="fp8_row_fast", m=1, n=528, k=256, rivals=("sglang/cutlass",))
        (client := Client(server.url, TOKEN)).report({"misses": [miss.to_json()]})
        assert [each.cure for each in client.misses()] == [miss.cure]

    with running_server(tmp_path / "data", *flags) as server:
        assert hits(server.url, **old) == before > users
        assert hits(server.url) >= alone | users
        assert "vllm: " in cli("diff", "qwen3_32b_fp8", "--server", server.url).out
        promoted = cli("promote", "--shipped", "--force", "--server", server.url)
        assert (promoted.status, "qwen3_32b_fp8 is at revision 4" in promoted.out) == (0, True)
        assert hits(server.url) == alone | users
        wait_until(lambda: httpx.get(f"{server.url}/v1/hosts").json())
        withdraw = [*TUNER, "rollback", "qwen3_32b_fp8", "--withdraw", "--server", server.url]
        subprocess.run(withdraw, env=os.environ | old, check=True)
