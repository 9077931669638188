"""The dispatcher, warm-up, estimates, both lookups and the server give one answer to what a call will run."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dispatch
from dispatch.backends import best_guess
from dispatch.ops.dense.half import run_linear
from dispatch.ops.dense.scaled import select_for_engine
from dispatch.ops.moe.layer import try_moe
from dispatch.ops.moe.operands import MoeOperands, MoeOptions
from tests.builders import CUBLASLT_13_1_0, H100, row, sm90, table
from tests.dispatch import stand_in
from tests.dispatch.experts import make_experts, make_tokens
from tests.server.uploads import put
from tuning_tables import Op, Problem, TorchConfig, load_catalog, write_table
from tuning_tables.estimate import estimate
from tuning_tables.families import Routing
from tuning_tables.keys import CHAINED, FALLBACK, dims_argument
from tuning_tables.workload import Shape, Workload

N, K = 512, 256
TABLES = (("first", "h100-sxm"), ("second", "h100-sxm"), ("borrowed", "h200"))
LOADED_CUBLASLT = "13.1.1"
"""Another release than that of the cuBLASLt rows, so that their fallbacks come into play."""
FP8, MOE, ROUTING = Op.FP8_TENSOR_FAST, Op.MOE_FP8_BLOCK, Routing(2, 1, 2)
DIMS = {Op.BF16: (), FP8: (), MOE: ROUTING.dims}
KERNELS = {op: [sm90(64, tile_n, op=op) for tile_n in (32, 64, 128)] for op in (Op.BF16, FP8)}
KERNELS[MOE] = [best_guess(Problem(MOE, m, N, K, DIMS[MOE]), H100) for m in (1, 64, 2048)]
ENGINE_KERNELS = {Op.BF16: (), FP8: ("vllm/cutlass", "sglang/cutlass"), MOE: ("vllm/triton", "sglang/triton")}


@st.composite
def drawn_rows(draw, op, with_cublaslt):
    """At most one row of each kind. Each has won its race against torch and each engine, lost it, or never run it."""
    rows, race = [], st.sampled_from([12.5, 12.5, 8.0, None])
    for dims in [DIMS[op]] if op is MOE else [(), (CHAINED,), (FALLBACK,), (CHAINED, FALLBACK)]:
        tied = [CUBLASLT_13_1_0] * 3 * (with_cublaslt and FALLBACK not in dims)
        if config := draw(st.sampled_from([*tied, *KERNELS[op], TorchConfig(), None, None])):
            m_min, m = draw(st.sampled_from([(1, None), (1, 8), (9, 64), (9, None)]))
            date = draw(st.sampled_from(["2026-01-01", "2026-02-01"]))
            rivals_us = {name: time_us for name in ENGINE_KERNELS[op] if (time_us := draw(race))}
            found = row(m_min, m, N, K, op, config, dims=dims, date=date, rivals_us=rivals_us)
            rows.append(replace(found, baseline_us=draw(race)))
    return rows


@st.composite
def drawn_tables(draw, op):
    with_cublaslt = op is not MOE and draw(st.booleans())
    return [table(*draw(drawn_rows(op, with_cublaslt)), name=name, device=device) for name, device in TABLES]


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


def run_one_call(op, m, chained):
    """Return the use of the row that a real call hit, or None, and whether it launched a kernel of ours."""
    dispatch.reset_stats()
    x, weight = (torch.zeros(rows, K, dtype=torch.float8_e4m3fn if op.is_fp8 else torch.bfloat16) for rows in (m, N))
    if op is MOE:
        experts, tokens = make_experts(op, ROUTING.experts, N, K), make_tokens(m, K, ROUTING.experts, ROUTING.top_k)
        operands = MoeOperands(tokens.x, experts.w13, experts.w2, *tokens[1:], experts.w13_scale, experts.w2_scale)
        launched = try_moe(operands, MoeOptions("silu", False, -1, (128, 128))) is not None
    elif op is FP8:
        scale = torch.ones(())
        handler, _ = select_for_engine(operands := (x, weight.T, scale, scale), None, torch.bfloat16, True, chained)
        launched = handler.run(*operands) is not None
    else:
        launched = run_linear(x, weight, dependent=chained, constant=chained) is not None
    stats = dispatch.stats()
    assert stats.hits + stats.misses == 1
    return next(iter(stats.by_row), None), launched


@pytest.mark.parametrize(
    ("op", "engine", "chained"),
    [
        (Op.BF16, None, False),
        (Op.BF16, "vllm", False),
        (Op.BF16, "vllm", True),
        (Op.BF16, "sglang", True),
        (FP8, "vllm", True),
        (FP8, "sglang", False),
        (MOE, "vllm", False),
    ],
)
@given(data=st.data(), m=st.sampled_from([1, 8, 9, 64, 65]))
def test_all_agree_with_the_dispatcher(built, client, cli, tmp_path, monkeypatch, op, engine, chained, data, m):
    tables, dims = data.draw(drawn_tables(op)), dict(DIMS[op])
    monkeypatch.setenv("DISPATCH_TABLES", str(folder := tmp_path / "tables"))
    for each in tables:
        write_table(each, folder)
        put(client, each, f"/v1/tables/{each.device}/{each.name}?force=true").raise_for_status()
    dispatch.configure(rival=engine, fusion=chained)
    used, launched = run_one_call(op, m, chained)
    assert launched == (used is not None and used.row.config in KERNELS[op])

    decision = dispatch.lookup(m, N, K, op, "h100", chained=chained, **dims)
    assert (decision.table, decision.row) == ((used.table, used.row) if used else (None, None))

    asked = {
        "op": op.value,
        "device": "h100",
        "cublaslt": LOADED_CUBLASLT,
        "engine": engine,
        "dims": dims_argument((CHAINED,) if chained else DIMS[op]),
    }
    asked = {name: value for name, value in asked.items() if value}
    printed = cli("lookup", m, N, K, "--json", *(f"--{name}={value}" for name, value in asked.items())).out
    served = client.get("/v1/lookup", params=asked | {"m": m, "n": N, "k": K}).json()
    assert json.loads(printed) == served == decision.to_json()

    built.clear()
    dispatch.warmup(device="h100", ops=op, weights=[(N, K)])
    if launched:
        assert used.row.config in [job.config for job in built]
    assert chained or all(job.call.dims == DIMS[op] for job in built)

    # An estimate is always for an engine, and takes every cuBLASLt row to run.
    if engine and not any(each.config == CUBLASLT_13_1_0 for drawn in tables for each in drawn.rows):
        workload = Workload("model", (Shape(op, N, K, **dims),), engine=engine)
        (timing,) = estimate(workload, load_catalog().entries, "h100", [m], fusion=chained).layers[0].timings
        torch_beat_cutlass = op is FP8 and used is not None
        status = "hit" if launched or torch_beat_cutlass else "slower" if used or decision.lost else "untuned"
        assert (timing.status, timing.table) == (status, decision.table)
