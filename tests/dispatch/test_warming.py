"""`dispatch.warmup` builds each kernel that a row needs, with no GPU."""

import pytest

import dispatch
from dispatch.backends.elementwise.program import quantizer_programs
from dispatch.cuda import cache
from tests.builders import row, sm90, table
from tuning_tables import InputError, Op, TorchConfig, write_table
from tuning_tables.files import user_tables_dir


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISPATCH_CACHE_DIR", str(tmp_path / "cache"))


def test_warmup_builds_each_serving_kernel_once_with_no_gpu():
    same = sm90(schedule="TILE1D")
    rows = row(1, 8), row(9, 16, config=same), row(17, 32, config=sm90(64, 32)), row(33, 64, config=TorchConfig())
    write_table(table(*rows), user_tables_dir())
    runs = [dispatch.warmup(device="h100", tables="mine") for _ in range(2)]
    assert [(run.kernels, run.compiled, run.failures) for run in runs] == [(2, 2, ()), (2, 0, ())]
    assert all(cache.peek(each.key) for each in quantizer_programs(Op.FP8_ROW, False, 90))
    assert dispatch.warmup(device="l40s").kernels == 0
    with pytest.raises(InputError, match="nowhere"):
        dispatch.warmup(device="h100", tables="nowhere")


def test_warmup_builds_for_fusion_only_in_an_engine_that_has_it_on():
    write_table(table(row(1, 8, rivals_us={"vllm": 99.0})), user_tables_dir())
    counts = []
    for options in ({}, {"rival": "vllm"}, {"fusion": False}):
        dispatch.configure(**options)
        counts.append(dispatch.warmup(device="h100", tables="mine").kernels)
    assert counts == [1, 2, 1]
