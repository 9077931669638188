"""Sweeps and `tuner verify` give cuBLASLt rows their fallbacks."""

import json
from contextlib import nullcontext

import pytest

from dispatch.backends import Candidate
from dispatch.cuda import driver
from tests.builders import CUBLASLT_13_1_0, H100, row, sm90, table
from tests.tuner.synthetic import SyntheticMeasurer
from tuner.measure import FINAL_ROUNDS, Status
from tuner.reports.summary import by_shape
from tuner.search.scope import Scope
from tuner.sweep.hardware import Hardware
from tuner.sweep.job_runner import SweepSettings
from tuner.sweep.jobs import Task
from tuner.sweep.sweep import Sweep
from tuning_tables import Bucket, Index, Op, TorchConfig, WeightKey, load_catalog, read_table, write_table
from tuning_tables.files import user_tables_dir
from tuning_tables.keys import CHAINED, FALLBACK


class WithCublasLt(SyntheticMeasurer):
    """Its one cuBLASLt algorithm takes 1 µs, and so wins wherever it runs."""

    def space(self, problem, backend, size=100):
        if backend == "cublaslt":
            return [Candidate(CUBLASLT_13_1_0, 1.0, {"tile_bit_0": 1})]
        return super().space(problem, backend, size)


def refuse_cublaslt(problem, config):
    return Status.REFUSED if config == CUBLASLT_13_1_0 else Status.OK


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    measurer = WithCublasLt(lambda _: 1e6)
    monkeypatch.setattr("tuner.measure.gpus.usable_gpus", lambda: [driver.Gpu(0, "H100", "h100-sxm", H100, "")])
    monkeypatch.setattr("tuner.sweep.hardware.open_hardware", lambda _: nullcontext(Hardware([measurer])))
    return measurer


def sweep(gpu, dims=(), backends=("cublaslt", "sm90"), fresh=False):
    task = Task(WeightKey(Op.FP8_ROW, 512, 256, dims=dims), Bucket(33, 64))
    job = Sweep([(task,)], Hardware([gpu]), SweepSettings("mine", Scope(backends), 8, fresh), user_tables_dir())
    job.run(None)
    return read_table(job.path).rows


def under_another_release(rival=None):
    return Index(load_catalog().entries, "h100", versions={"cublaslt": "13.1.1"}, rival=rival)


@pytest.mark.parametrize(("dims", "backends"), [((), ("cublaslt",)), ((CHAINED,), ("cublaslt", "sm90"))])
def test_a_sweep_stores_a_fallback_that_raced_the_engine(gpu, dims, backends):
    gpu.vllm_us = lambda _: 1e5
    tied, spare = sweep(gpu, dims, backends)
    assert (tied.config, spare.config.backend, spare.bucket) == (CUBLASLT_13_1_0, "sm90", (33, 64))
    assert under_another_release("vllm").decide(tied.key, 40).row == spare
    assert {problem.dims for problem, _, _ in gpu.raced} == {dims}
    assert [each["rows"] for each in by_shape([tied, spare], 90)] == [1]
    gpu.raced.clear()
    assert (sweep(gpu, dims, backends), gpu.raced) == ((tied, spare), [])


def test_a_fallback_leaves_torch_the_part_where_torch_is_faster(gpu):
    gpu.torch_us = lambda problem: 1.5 if problem.m == 33 else 1e6
    sweep(gpu)
    low, high = (under_another_release().lookup(m, 512, 256, "fp8_row").row for m in (33, 64))
    assert (low.is_fallback, low.config, high.config.backend) == (True, TorchConfig(), "sm90")


def test_a_later_sweep_replaces_or_removes_the_fallback(gpu):
    _, old = sweep(gpu)
    gpu.status = lambda _, config: Status.WRONG if config == old.config else Status.OK
    _, new = sweep(gpu, fresh=True)
    assert (new.is_fallback, new.config != old.config) == (True, True)
    gpu.status = refuse_cublaslt
    assert not any(each.is_fallback for each in sweep(gpu, fresh=True))


def test_only_the_missing_fallbacks_that_were_asked_for_are_tuned(cli, gpu):
    neighbour, gpu.status = sm90(64, 24, num_pipeline_stages=3), refuse_cublaslt
    tied = [row(9, 64, config=CUBLASLT_13_1_0), row(65, 128, config=CUBLASLT_13_1_0)]
    rows = row(1, 8, config=neighbour), *tied, row(33, 64, dims=(FALLBACK,)), row(op="bf16", config=CUBLASLT_13_1_0)
    path = write_table(table(*rows), user_tables_dir())
    command = ("verify", "mine", "--fallbacks", "--op", "fp8_row", "--up-to", 64, "--json")
    status, out, _ = cli(*command)
    (added,) = (each for each in read_table(path).rows if each not in rows)
    assert (status, json.loads(out)["fallbacks"], added.bucket, added.is_fallback) == (0, {str(path): 1}, (9, 32), True)
    raced = {config for _, config, _ in gpu.raced}
    assert (neighbour in raced, CUBLASLT_13_1_0 in raced, len(raced) <= 9) == (True, False, True)
    assert all(9 <= problem.m <= 32 for problem, _, _ in gpu.raced)
    assert (added.problem, added.config, FINAL_ROUNDS) in gpu.raced
    gpu.raced.clear()
    assert (cli(*command).status, gpu.raced) == (0, [])


def test_fallbacks_of_shipped_rows_go_to_the_users_folder_and_serve(cli, tmp_path, monkeypatch):
    write_table(table(row(config=CUBLASLT_13_1_0)), tmp_path / "shipped")
    monkeypatch.setattr("tuning_tables.catalog.SHIPPED_TABLES", tmp_path / "shipped")
    assert cli("verify", "mine", "--fallbacks").status == 0
    (spare,) = read_table(user_tables_dir() / "h100-sxm" / "mine.json").rows
    for release, expected in (("13.1.0", CUBLASLT_13_1_0), ("13.1.1", spare.config)):
        answer = json.loads(cli("lookup", 8, 512, 256, "--cublaslt", release, "--json").out)
        assert answer["row"]["config"] == expected.to_json()


def test_renew_adds_fallbacks_and_then_renews_them(cli, gpu):
    path = write_table(table(row(config=CUBLASLT_13_1_0)), user_tables_dir())
    assert json.loads(cli("verify", "mine", "--renew", "--json").out)["fallbacks"] == {str(path): 1}
    gpu.vllm_us = lambda _: 1e5
    assert cli("verify", "mine", "--renew", "--fallbacks").status == 0
    assert [(each.is_fallback, bool(each.origin.rivals_us)) for each in read_table(path).rows] == [(0, 0), (1, 1)]


def test_a_wrong_fallback_is_found_and_mended(cli, gpu):
    bad = sm90(64, 8)
    gpu.status = lambda _, config: Status.WRONG if config == bad else Status.OK
    write_table(table(row(config=CUBLASLT_13_1_0), row(config=bad, dims=(FALLBACK,))), user_tables_dir())
    assert [cli("verify", "mine", *flags).status for flags in ([], ["--fix"], [])] == [1, 0, 0]


def test_another_gpus_rows_get_no_fallback_from_this_one(cli):
    write_table(table(row(config=CUBLASLT_13_1_0), device="h200"), user_tables_dir())
    status, _, err = cli("verify", "mine", "--fallbacks")
    assert (status, "for another GPU" in err) == (1, True)


@pytest.mark.parametrize("flags", [("--dims", "fallback=1"), ("--cublaslt", "13")])
def test_bad_lookups_are_refused(cli, flags):
    assert cli("lookup", 8, 512, 256, *flags).status == 2
