"""The dispatcher, warm-up, estimates, both lookups and the server give one answer to what a call will run."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dispatch
from dispatch.ops.dense.half import try_linear
from tests.builders import CUBLASLT_13_1_0, row, sm90, table
from tests.dispatch import stand_in
from tests.server.uploads import put
from tuning_tables import Op, TorchConfig, load_catalog, write_table
from tuning_tables.estimate import estimate
from tuning_tables.keys import CHAINED, FALLBACK
from tuning_tables.workload import Shape, Workload

N, K = 512, 256
TABLES = (("first", "h100-sxm"), ("second", "h100-sxm"), ("borrowed", "h200"))
LOADED_CUBLASLT = "13.1.1"
"""Another release than that of the cuBLASLt rows, so that their fallbacks come into play."""
KERNELS = [sm90(64, tile_n, op="bf16") for tile_n in (32, 64, 128)]


@st.composite
def drawn_rows(draw, with_cublaslt):
    """At most one row of each kind. Each has won its race against torch, lost it, or never run it."""
    rows = []
    for dims in ((), (CHAINED,), (FALLBACK,), (CHAINED, FALLBACK)):
        tied = [CUBLASLT_13_1_0] * 3 * (with_cublaslt and FALLBACK not in dims)
        if config := draw(st.sampled_from([*tied, *KERNELS, TorchConfig(), None, None])):
            m_min, m = draw(st.sampled_from([(1, None), (1, 8), (9, 64), (9, None)]))
            date = draw(st.sampled_from(["2026-01-01", "2026-02-01"]))
            found = row(m_min, m, N, K, "bf16", config, dims=dims, date=date)
            rows.append(replace(found, baseline_us=draw(st.sampled_from([12.5, 12.5, 8.0, None]))))
    return rows


@st.composite
def drawn_tables(draw):
    with_cublaslt = draw(st.booleans())
    return [table(*draw(drawn_rows(with_cublaslt)), name=name, device=device) for name, device in TABLES]


@pytest.fixture
def built(monkeypatch):
    """Puts the CPU in an H100's place, and gives a list of the kernels that warm-up asks for."""
    jobs = []
    stand_in.install(monkeypatch)
    monkeypatch.setattr("dispatch.sources.library.current_versions", lambda: {"cublaslt": LOADED_CUBLASLT})
    monkeypatch.setattr("dispatch.warming.build_all", lambda asked, *_: jobs.extend(asked) or ())
    return jobs


@pytest.fixture
def client(start, tmp_path, monkeypatch):
    """A server that ships the same one small table as this process."""
    monkeypatch.setattr("tuning_tables.catalog.SHIPPED_TABLES", tmp_path / "shipped")
    return start()


def run_one_call(m, chained):
    """Return the use of the row that a real call hit, or None, and whether it launched a kernel of ours."""
    dispatch.reset_stats()
    x, weight = (torch.zeros(rows, K, dtype=torch.bfloat16) for rows in (m, N))
    launched = try_linear(x, weight, dependent=chained, constant=chained) is not None
    stats = dispatch.stats()
    assert stats.hits + stats.misses == 1
    return next(iter(stats.by_row), None), launched


@pytest.mark.parametrize(("engine", "chained"), [(None, False), ("vllm", False), ("vllm", True), ("sglang", True)])
@given(tables=drawn_tables(), m=st.sampled_from([1, 8, 9, 64, 65]))
def test_all_agree_with_the_dispatcher(built, client, cli, tmp_path, monkeypatch, engine, chained, tables, m):
    monkeypatch.setenv("DISPATCH_TABLES", str(folder := tmp_path / "tables"))
    for each in tables:
        write_table(each, folder)
        put(client, each, f"/v1/tables/{each.device}/{each.name}").raise_for_status()
    dispatch.configure(rival=engine, fusion=chained)
    used, launched = run_one_call(m, chained)
    assert launched == (used is not None and used.row.config in KERNELS)

    decision = dispatch.lookup(m, N, K, "bf16", "h100", chained=chained)
    assert (decision.table, decision.row) == ((used.table, used.row) if used else (None, None))

    asked = {
        "op": "bf16",
        "device": "h100",
        "cublaslt": LOADED_CUBLASLT,
        "engine": engine,
        "dims": "chained=1" * chained,
    }
    asked = {name: value for name, value in asked.items() if value}
    printed = cli("lookup", m, N, K, "--json", *(f"--{name}={value}" for name, value in asked.items())).out
    served = client.get("/v1/lookup", params=asked | {"m": m, "n": N, "k": K}).json()
    assert json.loads(printed) == served == decision.to_json()

    built.clear()
    dispatch.warmup(device="h100", ops="bf16", weights=[(N, K)])
    if launched:
        assert used.row.config in [job.config for job in built]
    assert chained or not any(job.call.dims for job in built)

    # An estimate is always for an engine, and takes every cuBLASLt row to run.
    if engine and not any(each.config == CUBLASLT_13_1_0 for drawn in tables for each in drawn.rows):
        workload = Workload("model", (Shape(Op.BF16, N, K),), engine=engine)
        (timing,) = estimate(workload, load_catalog().entries, "h100", [m], fusion=chained).layers[0].timings
        status = "hit" if launched else "slower" if used or decision.lost else "untuned"
        assert (timing.status, timing.table) == (status, decision.table)
