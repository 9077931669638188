"""The first start's tuning, from a worker's needs to rows in use."""

import logging
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import dispatch
from dispatch import runtime
from dispatch.integrations.startup import process, tuning
from dispatch.integrations.startup.needs import Need, missing_buckets
from dispatch.integrations.worker import WORKER
from tests.builders import L40S, row, table
from tests.dispatch import stand_in
from tests.dispatch.integrations import first_start
from tests.dispatch.integrations.rows import tune
from tests.waiting import wait_until
from tuning_tables import Index, Op, WeightKey, merge_table
from tuning_tables.files import user_tables_dir
from tuning_tables.rivals import VLLM_FLASHINFER_THEN_DEEP_GEMM, Rival
from tuning_tables.store import read_table

LOG = logging.getLogger("engine")
WEIGHT = WeightKey(Op.FP8_ROW_FAST, 1024, 512)
NEEDS = {Need(WEIGHT, 1, 16): 4}


@pytest.fixture
def starts(monkeypatch, tmp_path, caplog):
    stand_in.install(monkeypatch)
    caplog.set_level(logging.INFO, LOG.name)
    return first_start.install(monkeypatch, tmp_path)


def start(needs=NEEDS, rivals=()):
    """Do what a new worker does, and return the M up to 16 at which the first weight hits."""
    runtime.reset()
    WORKER.tuning_seconds = 0.0
    dispatch.configure(rival="vllm")
    runtime.current().add_rivals(rivals)
    tuning.tune_missing(lambda: needs, LOG)
    weight = next(iter(needs)).weight
    return [m for m in range(1, 17) if runtime.current().choose(0, weight, m)[1].decision.hit]


def stored():
    return read_table(user_tables_dir() / "h100-sxm" / "startup.json").rows


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def is_running(pid):
    return Path(f"/proc/{pid}").exists()


ALL, FIRST_BUCKET = list(range(1, 17)), list(range(1, 9))


def test_the_first_start_tunes_and_the_second_does_not(starts, caplog):
    assert start() == ALL
    assert "tuned 2 of 2 buckets" in caplog.text and not warnings(caplog)
    assert (start(), len(starts()), is_running(starts()[0])) == (ALL, 1, False)


def test_rows_race_the_kernel_that_the_layer_has_and_no_other(starts):
    assert start(rivals=[(WEIGHT, (Rival("vllm/unusual"),))]) == ALL
    assert {name for row in stored() for name in row.origin.rivals_us} == {"vllm/unusual"}


@pytest.mark.parametrize(("mode", "cause"), [("crash", "the driver has gone"), ("busy", "another process")])
def test_a_failure_costs_one_warning_and_the_next_start_goes_on(starts, monkeypatch, caplog, mode, cause):
    monkeypatch.setenv("TEST_STARTUP", mode)
    assert start() == FIRST_BUCKET
    (warning,), first = warnings(caplog), stored()
    assert cause in warning
    monkeypatch.delenv("TEST_STARTUP")
    assert start() == ALL
    assert "tuned 1 of 1 buckets" in caplog.text and set(map(str, first)) < set(map(str, stored()))


def test_a_hang_ends_with_the_budget(starts, monkeypatch, caplog):
    monkeypatch.setenv("TEST_STARTUP", "hang")
    monkeypatch.setenv("DISPATCH_TUNE_SECONDS", "40")
    assert (start(), is_running(starts()[0])) == (FIRST_BUCKET, False)
    (warning,) = warnings(caplog)
    assert "finished no bucket in its last" in warning


@pytest.mark.parametrize(("mode", "hits", "cause"), [("memory", FIRST_BUCKET, "not fit"), ("unraced", [], "not raced")])
def test_a_bucket_that_cannot_be_tuned_is_left_alone_for_a_day(
    starts, monkeypatch, caplog, private_home, mode, hits, cause
):
    monkeypatch.setenv("TEST_STARTUP", mode)
    assert start() == start() == hits
    (warning,) = warnings(caplog)
    assert cause in warning and len(starts()) == 1
    for note in private_home.glob("startup/failed-*"):
        os.utime(note, (0, time.time() - 25 * 3600))
    monkeypatch.delenv("TEST_STARTUP")
    assert (start(), len(starts())) == (ALL, 2)


def test_the_budget_waits_while_the_engines_kernel_compiles(starts, monkeypatch):
    monkeypatch.setenv("DISPATCH_TUNE_SECONDS", "20")
    monkeypatch.setenv("TEST_RIVAL_COMPILES_FOR", "20")
    weight = WEIGHT._replace(op=Op.FP8_BLOCK)
    assert start({Need(weight, 1, 8): 1}, [(weight, VLLM_FLASHINFER_THEN_DEEP_GEMM)]) == FIRST_BUCKET


def test_a_flashinfer_kernel_that_fails_is_tried_once_and_the_other_buckets_are_tuned(starts, monkeypatch, caplog):
    monkeypatch.setenv("TEST_BROKEN_RIVAL", "vllm/flashinfer")
    block = WEIGHT._replace(op=Op.FP8_BLOCK)
    assert start(NEEDS | {Need(block, 1, 16): 1}, [(block, VLLM_FLASHINFER_THEN_DEEP_GEMM)]) == ALL
    (warning,) = warnings(caplog)
    assert "vllm/flashinfer does not run" in warning and {row.op for row in stored()} == {WEIGHT.op}


def test_no_gemm_larger_than_the_engines_largest_step_gets_a_row(starts):
    start({Need(WEIGHT, 4097, 4200): 1})
    assert max(row.m for row in stored()) == 4200


def test_a_home_that_cannot_be_written_still_gives_this_start_its_rows(starts, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    for name in ("DISPATCH_HOME", "DISPATCH_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "file" / "folder"))
    assert start() == ALL
    (warning,) = warnings(caplog)
    assert "Set DISPATCH_HOME" in warning


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [("DISPATCH_TUNE", "0", "DISPATCH_TUNE is off"), ("DISPATCH_TABLES", "http://127.0.0.1:9", "from a server")],
)
def test_a_host_that_must_not_tune_says_why(starts, monkeypatch, caplog, variable, value, reason):
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr("dispatch.sources.fleet.Fleet", NoFleet)
    monkeypatch.setattr("dispatch.runtime.state.is_switched_off", lambda _: False)
    assert (start(), starts()) == ([], [])
    assert reason in caplog.text


class NoFleet:
    def __init__(self, *_):
        self.tables, self.close = tuple, tuple


def test_the_light_install_has_no_tuner(starts, monkeypatch, caplog):
    monkeypatch.setattr(process, "MODULE", "absent_package.startup")
    assert (start(), starts()) == ([], [])
    assert "this install has no tuner" in caplog.text


def test_a_fault_in_reading_the_layers_is_only_a_warning(starts, caplog):
    tuning.tune_missing(lambda: 1 / 0, LOG)
    assert len(warnings(caplog)) == 1


def worker(folder, results, rank=None):
    with pytest.MonkeyPatch.context() as monkeypatch:
        stand_in.install(monkeypatch)
        first_start.install(monkeypatch, folder)
        vars(WORKER).pop("is_single_rank", None)
        if rank is not None:  # as if each rank had a host of its own
            monkeypatch.setenv("DISPATCH_HOME", str(folder / f"home-{rank}"))
            monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
            torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
        results.put([str(runtime.current().choose(0, WEIGHT, m)[1].decision.row.origin) for m in start()])
        if rank is not None:
            torch.distributed.barrier()


@pytest.mark.parametrize("ranks", [(None, None), (0, 1)], ids=["replicas", "ranks"])
def test_workers_that_start_together_tune_once_and_use_the_same_rows(starts, tmp_path, ranks):
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    workers = [context.Process(target=worker, args=(tmp_path, results, rank)) for rank in ranks]
    for each in workers:
        each.start()
    first, second = (results.get(timeout=200) for _ in workers)
    for each in workers:
        each.join()
    assert (first == second, len(first), len(starts())) == (True, 16, 1)


def untuned_rank(folder, rank):
    """Return the M at which a rank hits, and its warnings, where each host has other rows and tuning is off."""
    found = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        stand_in.install(monkeypatch)
        monkeypatch.setenv("DISPATCH_TUNE", "0")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        monkeypatch.setenv("DISPATCH_HOME", str(folder / f"home-{rank}"))
        monkeypatch.setattr(LOG, "warning", lambda message, *_: found.append(message))
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
        rows = row(1 + 2 * rank, 4 + 4 * rank, *WEIGHT.shape, WEIGHT.op, rivals_us={"vllm": 20.0})
        merge_table(table(rows), user_tables_dir())
        for needs in (NEEDS, {Need(WEIGHT, 1, 12): 1}):
            for turn in range(2):
                if turn == rank:
                    found.append(start(needs))
                torch.distributed.barrier()
            if rank:  # for the second start, a source that only this host has
                monkeypatch.setenv("DISPATCH_TABLES", str(user_tables_dir()))
    return found


def test_ranks_that_do_not_tune_take_the_first_ones_rows_and_warn_of_other_sources(tmp_path):
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        first, second = pool.starmap_async(untuned_rank, [(tmp_path, 0), (tmp_path, 1)], chunksize=1).get(200)
    assert first == [[1, 2, 3, 4]] * 2
    same, warning, other = second
    assert (same, "chooses other rows" in warning, other) == ([1, 2, 3, 4], True, [*range(1, 9)])


def test_the_tuner_dies_with_its_engine(starts, monkeypatch, tmp_path):
    monkeypatch.setenv("TEST_STARTUP", "hang")
    code = f"from {__name__} import *; worker(Path({str(tmp_path)!r}), multiprocessing.SimpleQueue())"
    with subprocess.Popen([sys.executable, "-c", code]) as engine:
        wait_until(starts, 100)
        engine.kill()
    status = Path(f"/proc/{starts()[0]}/status")
    wait_until(lambda: not is_running(starts()[0]) or "zombie" in status.read_text())


def test_only_the_buckets_that_lack_rows_are_missing_and_the_costliest_weight_is_first(starts):
    small, large = WeightKey(Op.BF16, 256, 256), WeightKey(Op.BF16, 8192, 1024)
    tune([(Op.BF16, 256, 256)], "vllm")
    dispatch.configure(rival="vllm")
    needs = {Need(small, 1, 100): 2, Need(large, 1, 12): 1, Need(WeightKey(Op.FP8_ROW_FAST, 7, 3), 1, 8): 1}
    misses = missing_buckets(runtime.current().library.index(0), needs)
    assert [(miss.weight, *miss.seen) for miss in misses] == [(large, 1, 8), (large, 9, 12), (small, 65, 100)]


def test_on_ada_the_experts_need_rows_for_the_engines_own_kernel():
    experts = WeightKey(Op.MOE_BF16, 768, 2048, dims=(("experts", 8), ("top_k", 2)))
    (miss,) = missing_buckets(Index((), "l40s", L40S, rival="vllm"), {Need(experts, 1, 8): 1})
    assert miss.weight == experts.with_dim("engine", "vllm")


@pytest.mark.gpu
@pytest.mark.parametrize("is_busy", [True, False], ids=["busy", "idle"])
def test_on_a_gpu_it_records_times_only_while_no_other_process_runs_kernels(is_busy, caplog, monkeypatch):
    """The idle case needs the GPU to itself. Its other process holds a context, as a second engine would."""
    monkeypatch.setenv("DISPATCH_TUNE_SECONDS", "400")  # other tests may be taking the CPU
    code = "import torch; x = torch.ones(4096, 4096, device='cuda'); print(flush=True)\n"
    code += "while True: (x @ x).sum().item()" if is_busy else "input()"
    weight = WeightKey(Op.BF16, 4608, 3584, dims=(("chained", 1),))
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            before = process.free_bytes(0)
            hits = start({Need(weight, 1, 8): 1})
            assert process.free_bytes(0) > before - (64 << 20) or is_busy
        finally:
            other.kill()
    assert hits == ([] if is_busy else FIRST_BUCKET), caplog.text
    assert ("another process is using the GPU" in caplog.text) == is_busy
