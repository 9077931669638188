"""`tuner verify`, with --fix and --renew."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest

from dispatch.cuda import driver
from tests.builders import H100, row, sm90, table
from tests.tuner.synthetic import ENVIRONMENT, SyntheticMeasurer, true_us
from tuner.measure import Status
from tuner.sweep.hardware import Hardware
from tuning_tables import Index, Op, Problem, TorchConfig, codec, find_table, load_catalog, read_table, write_table
from tuning_tables.files import user_tables_dir
from tuning_tables.layering import Served

BAD = sm90(64, 8)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    measurer = SyntheticMeasurer(lambda _: 1e9, lambda _, config: Status.WRONG if config == BAD else Status.OK)
    monkeypatch.setattr("tuner.measure.gpus.usable_gpus", lambda: [driver.Gpu(0, "H100", "h100-sxm", H100, "")])
    monkeypatch.setattr("tuner.sweep.hardware.open_hardware", lambda _: nullcontext(Hardware([measurer])))
    return measurer


def statuses(cli, name):
    return [cli("verify", name, "--device", "h100", *flags).status for flags in ([], ["--fix"], [])]


def test_fix_retunes_only_the_bad_row_and_in_its_own_file(cli, tmp_path, monkeypatch):
    (path := tmp_path / "anywhere.json").write_text(codec.dumps(table(row(1, 8), row(9, 40, config=BAD))))
    monkeypatch.setenv("DISPATCH_TABLES", str(path))
    assert statuses(cli, "mine") == [1, 0, 0]
    kept, *mended = read_table(path).rows
    assert (kept, mended[0].m_min, mended[-1].m, user_tables_dir().exists()) == (row(1, 8), 9, 40, False)


@pytest.mark.parametrize(("shapes", "expected"), [((), [1, 1, 1]), (((512, 256), (1024, 256)), [1, 0, 0])])
def test_a_wildcard_row_is_mended_only_if_no_shape_is_left_to_it(cli, tmp_path, shapes, expected):
    path = write_table(table(row(1, 8, -1, -1, config=BAD), shapes=shapes, opt_in=True), tmp_path)
    assert statuses(cli, path) == expected


def test_a_servers_row_is_not_mended_until_it_is_pushed(cli, monkeypatch):
    monkeypatch.setenv("DISPATCH_TABLES", "http://127.0.0.1:1")
    monkeypatch.setattr("tuner.cli.options.fetch_tables", lambda _: [Served(table(row(1, 8, config=BAD)))])
    status, _, err = cli("verify", "mine", "--fix")
    assert (status, "tuner push" in err) == (1, True)


def test_a_name_stands_for_every_row_that_serves_under_it(cli):
    shipped = find_table("max_llama_405b_fp8").table
    write_table(replace(shipped, rows=(shipped.rows[0], row()), opt_in=False), user_tables_dir())
    report = json.loads(cli("verify", shipped.name, "--json").out)
    assert report["counts"] == {"ok": len(shipped.rows) + 1}


def test_a_loss_inside_a_rows_range_is_found(cli, gpu, tmp_path):
    gpu.torch_us = lambda problem: true_us(problem._replace(m=256), sm90()) * (0.5 if problem.m == 208 else 1.01)
    status, out, _ = cli("verify", write_table(table(row(129, 256)), tmp_path), "--json")
    assert (status, json.loads(out)["rows"][0]["message"][:8]) == (1, "at M=208")


def test_renewed_rows_are_not_stale_and_have_times_by_the_protocol(cli, gpu, tmp_path):
    old = row(1, 8, versions={"driver": "0"}), row(9, 64, config=TorchConfig(), versions={"driver": "0"})
    path = write_table(table(*old), tmp_path)
    assert json.loads(cli("verify", path, "--renew", "--json").out)["renewed"] == {str(path): 2}
    rows = read_table(path).rows
    assert [(each.bucket, each.config) for each in rows] == [(each.bucket, each.config) for each in old]
    assert [(each.origin.changes(ENVIRONMENT.versions), each.baseline_us) for each in rows] == [((), 1e9)] * 2
    assert {(8, 20), (64, 20)} <= {(problem.m, rounds) for problem, _, rounds in gpu.raced}


@pytest.mark.parametrize("weight", [(1024, 4096), (-1, -1)])
def test_renewing_shipped_rows_hides_none_of_the_users(cli, weight):
    mine = row(2, 3, *weight)
    write_table(table(mine, shapes=((1024, 4096),)), user_tables_dir())
    assert json.loads(cli("verify", "llama_8b_fp8", "--op", "fp8_row", "--renew", "--json").out)["renewed"]
    index = Index(load_catalog().entries, "h100-sxm")
    assert index.lookup(2, 1024, 4096, "fp8_row").row == mine
    assert index.lookup(4096, 1024, 4096, "fp8_row").row.origin.card == ENVIRONMENT.card


@pytest.mark.parametrize("name", ["borrowed", "max_llama_8b_fp8"])
def test_borrowed_and_opt_in_rows_are_not_copied_into_service(cli, name):
    path = write_table(table(row(), name="borrowed", device="h200"), user_tables_dir())
    assert json.loads(cli("verify", name, "--renew", "--json").out)["renewed"] == {}
    assert list(user_tables_dir().rglob("*.json")) == [path]


@pytest.mark.parametrize("config", [sm90(), TorchConfig()])
def test_a_row_is_split_where_it_loses_to_an_engine_and_still_serves_elsewhere(cli, gpu, tmp_path, config):
    ours = true_us(Problem(Op.FP8_ROW, 256, 512, 256), sm90())
    gpu.torch_us = lambda _: 1.2 * ours
    gpu.vllm_us = lambda problem: ours * (0.5 if 176 <= problem.m <= 208 else 1.25)
    path = write_table(table(row(129, 256, config=config)), tmp_path)
    assert cli("verify", path, "--renew").status == 0
    anywhere, in_vllm = (Index([find_table(str(path))], "h100", rival=rival) for rival in (None, "vllm"))
    assert all(anywhere.lookup(m, 512, 256, "fp8_row").row.config == config for m in range(129, 257))
    lost = [m for m in range(129, 257) if not in_vllm.lookup(m, 512, 256, "fp8_row").hit]
    assert set(range(176, 209)) <= set(lost) <= set(range(161, 256))


def test_renewing_a_block_row_races_flashinfer_where_vllm_runs_it_and_keeps_the_margin_over_sglang(cli, gpu, tmp_path):
    gpu.vllm_us = lambda _: 1e6
    old = row(17, 48, op="fp8_block", rivals_us={"vllm": 11.0, "sglang": 15.0}, versions={"sglang": "0.5.17"})
    path = write_table(table(old, row(49, 64, op="fp8_block")), tmp_path)
    assert cli("verify", path, "--renew", "--up-to", 48).status == 0
    few, more, unchecked = read_table(path).rows
    assert [each.bucket for each in (few, more)] == [(17, 31), (32, 48)]
    assert set(few.origin.rivals_us) == {"vllm/flashinfer", "vllm/deep_gemm", "vllm/cutlass", "sglang"}
    assert set(more.origin.rivals_us) == {"vllm/deep_gemm", "vllm/cutlass", "sglang"}
    for each in (few, more):
        assert each.origin.rivals_us["sglang"] / each.time_us == pytest.approx(1.5, rel=1e-3)
        assert each.origin.versions["sglang"] == "0.5.17"
    assert unchecked == row(49, 64, op="fp8_block")


def test_one_bad_race_does_not_cost_a_row_its_kernel(cli, gpu, tmp_path):
    times = iter([1])
    gpu.torch_us = lambda _: next(times, 1e9)
    assert cli("verify", path := write_table(table(row(1, 8)), tmp_path), "--renew").status == 0
    assert [each.config for each in read_table(path).rows] == [sm90()]


def test_the_failed_rows_are_named_even_if_their_repair_is_stopped(cli, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tuner.cli.sweep_report.run_sweep", stop)
    status, out, _ = cli("verify", write_table(table(row(9, 40, config=BAD)), tmp_path), "--fix")
    assert status != 0
    assert "M=9..40" in out and "wrong" in out
