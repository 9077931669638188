"""Counting, logging and writing misses."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import dispatch
import dispatch.nn
from dispatch import runtime
from dispatch.telemetry import records
from tests.dispatch import graphs, stand_in
from tests.waiting import wait_until
from tuning_tables.miss_file import read_misses


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def test_a_miss_is_counted_by_bucket_and_logged_once_with_its_cure(caplog):
    caplog.set_level(logging.INFO, "dispatch")
    for m in (9, 16, 12, 17):
        dispatch.linear(normal(m, 64), normal(32, 64))
    dispatch.matmul(normal(3, 64), normal(64, 32))
    stats = dispatch.stats()
    assert (stats.hits, stats.misses) == (0, 5)
    assert [(miss.m, miss.count, miss.curable) for miss in stats.by_miss] == [
        (16, 3, True),
        (17, 1, True),
        (3, 1, False),
    ]
    assert [message.rpartition("; ")[2] for message in caplog.messages] == [
        "tune it with: tuner sweep --weight 32x64 --op bf16 --m 9",
        "tune it with: tuner sweep --weight 32x64 --op bf16 --m 17",
        "no row can cover it",
    ]
    dispatch.reset_stats()
    assert dispatch.stats().misses == 0


def test_threads_lose_no_count():
    x, weight = normal(1, 8), normal(8, 8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: [dispatch.linear(x, weight) for _ in range(2000)], range(8)))
    assert dispatch.stats().misses == 16_000


def test_distinct_misses_have_a_limit(monkeypatch):
    monkeypatch.setattr(records, "MAX_DISTINCT_MISSES", 2)
    for n in (8, 16, 24, 32):
        dispatch.linear(normal(1, 8), normal(n, 8))
    stats = dispatch.stats()
    assert (stats.misses, len(stats.by_miss), stats.dropped) == (4, 2, 2)


def test_the_miss_file_survives_a_kill(tmp_path):
    code = "import dispatch, time, torch; x = torch.ones(4, 8).bfloat16()\n"
    code += "dispatch.linear(x, x.repeat(2, 1)); time.sleep(99)"
    path = tmp_path / "new folder" / "misses"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"DISPATCH_MISS_FILE": str(path)}) as child:
        wait_until(lambda: path.exists() and path.stat().st_size)
        child.send_signal(signal.SIGKILL)
    assert [(miss.m, miss.n, miss.count) for miss in read_misses(path).misses] == [(4, 8, 1)]


def test_a_forked_worker_writes_its_own_counts_and_not_its_parents(tmp_path):
    dispatch.configure(miss_file=tmp_path / "misses")
    x = normal(8, 8)
    dispatch.linear(x, x)

    def work():
        torch.set_num_threads(1)  # OpenMP's own threads do not survive a fork
        for _ in range(5):
            dispatch.linear(x, x)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    runtime.reset()
    assert [miss.count for miss in read_misses(tmp_path / "misses").misses] == [6]


def test_a_miss_file_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    dispatch.configure(miss_file=tmp_path)
    for m in (1, 99):
        dispatch.linear(normal(m, 8), normal(8, 8))
        runtime.current().writer.flush()
    assert len(caplog.records) == 1


def test_a_miss_names_the_engines_kernel_that_ran_it(monkeypatch, tmp_path):
    stand_in.install(monkeypatch), graphs.install(monkeypatch)
    dispatch.configure(rival="sglang", miss_file=tmp_path / "misses")
    for dtype in (torch.bfloat16, torch.float32):
        dispatch.linear(normal(1, 64, dtype=dtype), normal(32, 64, dtype=dtype))
    found = {miss.op: (miss.caller, miss.rivals) for miss in read_misses(tmp_path / "misses").misses}
    assert found == {"bf16": ("sglang", ("sglang/torch",)), "float32": ("sglang", ("sglang",))}
