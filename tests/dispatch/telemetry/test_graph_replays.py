"""Hits and misses that follow the replays of CUDA graphs."""

import gc
import weakref

import pytest
import torch

import dispatch
from dispatch import runtime
from dispatch.telemetry.graph_replays import count_replays
from dispatch.telemetry.records import Records
from tests.builders import row, table
from tests.dispatch import graphs, stand_in
from tuning_tables import write_table
from tuning_tables.files import user_tables_dir
from tuning_tables.miss_file import read_misses


def records():
    return runtime.current().records


def step(m, device="cpu"):
    """Three calls of one weight, and one of another."""
    x, *weights = (torch.ones(rows, 256, dtype=torch.bfloat16, device=device) for rows in (m, 512, 512, 512, 1024))
    return lambda: [dispatch.linear(x, weight) for weight in weights]


@pytest.fixture
def counted(monkeypatch):
    stand_in.install(monkeypatch)
    graphs.install(monkeypatch)
    write_table(table(row(op="bf16")), user_tables_dir())
    for _ in range(2):
        count_replays(torch.cuda.CUDAGraph, records)


def test_each_replay_counts_the_calls_of_its_own_graph(counted, tmp_path):
    dispatch.configure(miss_file=tmp_path / "misses")
    small, large = graphs.capture(step(8), replays=1000), graphs.capture(step(2048), replays=1)
    earlier = records().totals()
    assert (earlier.hits.total(), small.runs, large.runs) == (3 * 1001, 1000, 1)
    small.replay()
    assert records().totals().since(earlier).hits.total() == 3
    assert (dispatch.stats().hits, dispatch.stats().misses) == (3, 5)

    runtime.reset()
    found = [(each.m, each.n, each.count) for each in read_misses(tmp_path / "misses").misses if not each.captured]
    assert found == [(8, 1024, 1001), (2048, 512, 3), (2048, 1024, 1)]  # a count at capture alone ranks M=8 last


def test_a_graph_is_freed_at_once_and_its_replays_stay_counted(counted):
    gc.disable()
    try:
        graph = weakref.ref(graphs.capture(step(8), replays=5))
        assert graph() is None
    finally:
        gc.enable()
    assert ([records().totals().hits.total() for _ in range(2)], records()._graphs) == ([18, 18], [])


@pytest.mark.parametrize("broken", ["begin_capture", "end_capture"])
def test_a_fault_in_counting_costs_one_warning_and_no_graph(counted, monkeypatch, caplog, broken):
    monkeypatch.setattr(Records, broken, lambda *_: 1 / 0)
    assert [graphs.capture(step(8), replays=2).runs for _ in range(2)] == [2, 2]
    assert (len(caplog.messages), records().totals().hits.total()) == (1, 6)


@pytest.mark.gpu
def test_the_replays_of_a_real_graph_count(tuned, monkeypatch):
    tuned("bf16")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Counted", (torch.cuda.CUDAGraph,), {}))
    count_replays(torch.cuda.CUDAGraph, records)
    (run := step(8, "cuda"))()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = run()
    for _ in range(10):
        graph.replay()
    totals = records().totals()
    assert (totals.hits.total(), sum(miss.count for miss in totals.misses.values())) == (36, 12)
    assert all((each == 256).all() for each in outputs)
