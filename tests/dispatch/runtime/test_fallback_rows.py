"""Calls and warm-up on a host whose cuBLASLt is not the one that a row was tuned under."""

import pytest

import dispatch
from dispatch.backends import get_backend
from dispatch.ops.dense.half import run_linear
from tests.builders import CUBLASLT_13_1_0, row, sm90, table
from tests.dispatch import stand_in, tensors
from tests.dispatch.tensors import close, counts, normal
from tuning_tables import write_table
from tuning_tables.files import user_tables_dir
from tuning_tables.keys import CHAINED, FALLBACK

SPARE = sm90(64, 32, op="bf16")


@pytest.fixture(autouse=True)
def rows(monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    stand_in.install(monkeypatch)
    monkeypatch.setattr("dispatch.sources.library.current_versions", lambda: {"cublaslt": "13.1.1"})
    tied = row(1, 16, op="bf16", config=CUBLASLT_13_1_0), row(op="bf16", config=CUBLASLT_13_1_0, dims=(CHAINED,))
    write_table(table(*tied, row(1, 8, op="bf16", config=SPARE, dims=(FALLBACK,))), user_tables_dir())


def test_the_fallback_runs_and_torch_takes_the_rest_as_a_hit():
    weight = normal(512, 256)
    for x in (normal(8, 256), normal(9, 256)):
        close(dispatch.linear(x, weight), x @ weight.T)
    assert (counts(), [(call.m, call.dims) for call in stand_in.launched]) == ((2, 0), [(8, ())])


def test_a_chained_call_runs_the_plain_row_as_a_plain_call():
    assert run_linear(normal(8, 256), normal(512, 256), dependent=True, constant=True) is not None
    assert [(call.dims, call.constant_weights) for call in stand_in.launched] == [((), True)]


def test_warm_up_builds_the_fallback(monkeypatch):
    built = []
    monkeypatch.setattr(get_backend("sm90"), "build", lambda config, call, _: built.append((config, call.dims)))
    monkeypatch.setattr("dispatch.warming.build_all", lambda jobs, *_: [job.build() for job in jobs] and ())
    dispatch.warmup(device="h100", tables="mine")
    assert built == [(SPARE, ())]
