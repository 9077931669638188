"""Run by tests/test_new_format.py, where `dispatch/formats/` has a folder for the op `made_up`."""

import json

import pytest
import torch

import dispatch
from dispatch.formats import format_of
from dispatch.ops.dense import dense_gemm
from tests.dispatch import stand_in
from tests.tuner.cpu_measurer import KERNEL_US, TORCH_US, measure_on_cpu
from tests.tuner.workloads.model_configs import saved
from tuning_tables import Op, Problem

M, N, K = 16, 1536, 256


@pytest.fixture
def swept(cli, racer, monkeypatch):
    measure_on_cpu(racer, monkeypatch)
    workload = ("--weight", f"{N}x{K}", "--op", "made_up", "--m", M)
    result = cli("sweep", *workload, "--name", "mine", "--backend", "sm90", "--trials", 3, "--json")
    assert result.status == 0, result.err
    dispatch.reload()
    return json.loads(result.out)


def test_a_sweep_stores_a_row_and_its_trials(cli, swept, tmp_path):
    (row,) = json.loads(cli("show", "mine", "--json").out)["rows"]
    assert (row["op"], row["config"]["backend"]) == ("made_up", "sm90")
    assert (row["time_us"], row["baseline_us"]) == (KERNEL_US, TORCH_US)
    assert json.loads(cli("lookup", M, N, K, "--op", "made_up", "--json").out)["row"] == row
    drawn = cli("plot", "mine", "--kind", "search", "--out", tmp_path / "search.svg")
    assert (drawn.status, drawn.err) == (0, "")


def test_an_estimate_finds_the_row(cli, swept, tmp_path):
    model = saved(tmp_path, intermediate_size=N // 2)
    estimated = cli("estimate", "--model", model, "--op", "made_up", "--m", M, "--json")
    assert estimated.status == 0, estimated.err
    timings = {each["label"]: (each["op"], *each["timings"]) for each in json.loads(estimated.out)["layers"]}
    op, timing = timings["gate_up"]
    assert (op, timing["status"], timing["table"]) == ("made_up", "hit", "mine")
    # No engine's kernel raced the row, so the time is the roofline's: a byte a weight, and a bf16 scale for each 64.
    assert (timing["measured"], timing["ours_us"] > 0) == (False, True)
    assert Problem(Op(op), M, N, K).traffic_bytes == N * K + 2 * N * K // 64 + 2 * M * (N + K)
    assert timings["down"][1]["status"] == "untuned"


def test_a_call_hits_the_row_and_another_m_misses(swept):
    op, generator = Op("made_up"), torch.Generator().manual_seed(0)
    weight = format_of(op).quantize_weight(torch.randn(N, K, generator=generator))
    stand_in.launched.clear()
    for m in (M, 100):
        x = format_of(op).random_input(m, K, generator)
        exact = format_of(op).input_reference(x) @ format_of(op).weight_reference(weight).T
        assert (dense_gemm(op, x, weight) - exact).norm() < 0.004 * exact.norm()
    assert [call.problem for call in stand_in.launched] == [Problem(op, M, N, K)]
    assert (dispatch.stats().hits, [miss.op for miss in dispatch.stats().by_miss]) == (1, ["made_up"])
