"""Whole sweeps, from recorded trials and on a made-up GPU."""

import itertools
import json
import re
import signal
import subprocess
import sys
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import pytest

from dispatch.cuda import driver
from tests.builders import row, table
from tests.tuner.synthetic import ENVIRONMENT, SyntheticMeasurer
from tests.waiting import wait_until
from tuner.measure import Status
from tuner.measure.builder import Builder, Built
from tuner.measure.measurer import GpuLostError
from tuner.measure.replay import RECORDINGS, ReplayMeasurer
from tuner.measure.trials import read_trials, trials_dir
from tuner.search.scope import Scope
from tuner.search.studies import studies_lock
from tuner.search.weight_search import History, kernel_of
from tuner.sweep.budget import Budget, parse_duration
from tuner.sweep.hardware import Hardware
from tuner.sweep.job_runner import Assignment, SweepSettings, run_job
from tuner.sweep.jobs import plan_jobs
from tuner.sweep.sweep import Sweep
from tuning_tables import (
    STANDARD_BUCKETS,
    Index,
    InputError,
    Op,
    Problem,
    TorchConfig,
    find_table,
    merge_table,
    read_table,
    write_table,
)
from tuning_tables.files import user_tables_dir
from tuning_tables.miss_file import append_misses
from tuning_tables.misses import Miss
from tuning_tables.workload import Shape

SHAPES = [Shape(Op.FP8_ROW, n, 4096) for n in (1024, 2048)]
REPLAY = ("sweep", "--model", "llama-8b-fp8")


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(driver, "gpu_count", lambda: 0)


def swept(*measurers, seconds=None, ms=(8, 16, 64), **settings):
    settings = SweepSettings("mine", Scope(("sm90",)), **{"trials": 8} | settings)
    sweep = Sweep(plan_jobs(SHAPES, ms), Hardware(measurers), settings, user_tables_dir())
    sweep.run(seconds)
    return sweep


def test_a_later_sweep_prefers_the_kernels_of_the_rows_that_stay():
    class Even(SyntheticMeasurer):
        def _outcome(self, problem, config, rounds):
            return super()._outcome(problem, config, rounds)._replace(time_us=1, baseline_us=1 + (config != torch))

    def kernels(rows):
        return {kernel_of(each.config, problem, ENVIRONMENT.limits) for each in rows}

    torch, problem = TorchConfig(), Problem(Op.FP8_ROW, 8, 1024, 4096)
    shapes, settings = [Shape(Op.FP8_ROW, 1024, 4096, 8)], SweepSettings("mine", Scope(("sm90",)), fresh=True)

    def winners(measurer):
        sweep = Sweep(plan_jobs(shapes), Hardware([measurer]), settings, user_tables_dir())
        sweep.run(None)
        return kernels(sweep.table.rows)

    usual = winners(first := Even())
    tried = (row(1, 8, 512, 4096, config=config) for at, config, _ in first.raced if at == problem and config != torch)
    staying = next(each for each in tried if not kernels([each]) <= usual)
    merge_table(table(staying), user_tables_dir())
    assert winners(Even()) == kernels([staying])


def hear_ctrl_c():
    """A test run in the background passes on that it ignores it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


class Lost(SyntheticMeasurer):
    def race(self, problem, configs, rounds):
        if problem.m > 8:
            raise GpuLostError("gone")
        return super().race(problem, configs, rounds)


def test_a_sweep_of_a_few_m_takes_only_their_buckets():
    (job,) = plan_jobs([Shape(Op.FP8_ROW, 8, 16), Shape(Op.FP8_TENSOR, 8, 16, 9000)], [3, 5, 100])
    assert [(task.bucket, task.wanted) for task in job] == [
        ((1, 8), (3, 5)),
        ((65, 128), (100,)),
        ((4097, None), (9000,)),
    ]
    assert [task.bucket for task in plan_jobs(SHAPES)[0]] == list(STANDARD_BUCKETS)


def test_a_gated_op_races_the_rows_that_its_plain_gemm_has_just_got():
    class Measurer(SyntheticMeasurer):
        def use_rows(self, rows):
            self.raced.append(list(rows))

    jobs = plan_jobs([Shape(op, 2048, 1024, chained=1) for op in (Op.GATED_BF16, Op.BF16)], [8, 512])
    Sweep(jobs, Hardware([measurer := Measurer()]), SweepSettings("mine", Scope(("sm90",)), 4), user_tables_dir()).run(
        None
    )
    given, gated = [], 0
    for each in measurer.raced:
        if isinstance(each, list):
            given = each
        elif each[0].op is Op.GATED_BF16:
            gated += 1
            assert any(row.op is Op.BF16 and row.bucket.holds(each[0].m) for row in given)
    assert gated


def test_finished_work_is_reused_only_on_the_same_gpu_and_versions():
    first = swept(SyntheticMeasurer())
    assert {each.origin.versions == {"driver": "1", "sm90": "a"} for each in first.table.rows} == {True}
    assert (swept(again := SyntheticMeasurer()).table, again.raced) == (first.table, [])
    for changes in ({"card": "Another"}, {"versions": {"driver": "2"}}):
        assert not any(
            each.resumed for each in swept(SyntheticMeasurer(environment=replace(ENVIRONMENT, **changes))).finished
        )
    assert not any(each.resumed for each in swept(SyntheticMeasurer(), fresh=True).finished)


def test_what_crashed_is_kept_as_a_trial_and_not_tried_again():
    crashing = SyntheticMeasurer(status=lambda _, config: Status.CRASHED if config.prefetch_bytes > 1500 else Status.OK)
    swept(crashing)
    swept(longer := SyntheticMeasurer(), trials=12)
    crashed = {
        (problem, config) for problem, config, _ in crashing.raced if getattr(config, "prefetch_bytes", 0) > 1500
    }
    assert crashed
    assert not crashed & {(problem, config) for problem, config, _ in longer.raced}
    assert (read_trials([trials_dir("h100-sxm", "mine")])["status"] == "crashed").sum() == len(crashed)


def test_the_work_of_a_lost_gpu_goes_to_another():
    with pytest.raises(GpuLostError):
        swept(Lost())
    sweep = swept(Lost(), SyntheticMeasurer(), fresh=True)
    assert len(sweep.finished) == sweep.tasks == 6
    assert read_table(sweep.path) == sweep.table


def test_resumed_rows_do_not_replace_later_ones():
    first = swept(SyntheticMeasurer())
    merge_table(table(later := row(1, 8, 1024, 4096, date="2999-01-01")), user_tables_dir())
    assert all(each.resumed for each in swept(SyntheticMeasurer()).finished)
    assert later in read_table(first.path).rows


def test_waiting_for_another_sweep_is_told_and_ends_with_the_budget():
    heard = []
    with studies_lock(ENVIRONMENT, "fp8_row_1024x4096_sm90"):
        sweep = swept(SyntheticMeasurer(), seconds=1, on_wait=heard.append)
    assert heard == ["Waiting for another sweep that is tuning fp8_row N=1024 K=4096."]
    assert 1024 not in {each.task.weight.n for each in sweep.finished}


def test_a_fresh_sweep_stays_fresh_when_a_job_changes_gpus():
    jobs = plan_jobs([Shape(op, 1024, 4096) for op in (Op.FP8_ROW, Op.FP8_TENSOR)], (8, 16))
    settings, budget = SweepSettings("mine", Scope(("sm90",)), 4, fresh=True), Budget(None, 4, 1)
    Sweep(jobs, Hardware([SyntheticMeasurer()]), settings, user_tables_dir()).run(None)
    assignment, finished = Assignment(deque(jobs[0]), History()), []
    with pytest.raises(GpuLostError):
        finished += run_job(assignment, Lost(), settings, budget)
    finished += run_job(assignment, SyntheticMeasurer(), settings, budget)
    assert [(each.task, each.resumed) for each in finished] == [(task, False) for task in jobs[0]]


@pytest.mark.parametrize(("seconds", "prefill_trials"), [(1000, 6), (None, 12)])
def test_a_budget_that_prefill_needs_whole_shortens_its_searches_and_not_decodes(monkeypatch, seconds, prefill_trials):
    monkeypatch.setattr("tuner.sweep.jobs._BUCKET_SECONDS", 1000)
    sweep = swept(SyntheticMeasurer(), seconds=seconds, ms=(8, 512), trials=12)
    trials = read_trials([trials_dir(ENVIRONMENT.device, "mine")]).query("phase == 'search'")
    counts = trials.groupby(["n", "m"]).size()
    assert [counts[n, m] for n in (1024, 2048) for m in (8, 512)] == [12, prefill_trials] * 2
    assert len(sweep.finished) == 4


def test_a_spent_budget_stops_the_sweep_and_the_next_goes_on():
    assert not swept(SyntheticMeasurer(), seconds=1e-9).finished
    assert len(swept(SyntheticMeasurer(), seconds=3600).finished) == 6
    assert [parse_duration(text) for text in ("90", "5m", "1h 30M", "2.5min")] == [90, 300, 5400, 150]
    for text in ("", "soon", "-5m", "0s", "5d"):
        with pytest.raises(InputError):
            parse_duration(text)


def test_with_no_gpu_it_replays_and_invents_nothing(cli, private_home):
    status, out, _ = cli(*REPLAY, "--op", "fp8_row")
    assert (status, out.startswith("No NVIDIA GPU was found")) == (0, True)
    assert not user_tables_dir().exists()
    made = find_table(str(private_home / "replayed" / "h100-sxm" / "llama_8b_fp8.json"))
    recording, index = ReplayMeasurer.shipped("h100-sxm"), Index([made], "h100")
    for each in made.table.rows:
        outcome = recording.recorded(Problem(each.op, each.origin.m, each.n, each.k))[each.config]
        assert (each.origin.kind, each.time_us) == ("replayed", round(outcome.time_us, 3))
    assert all(index.lookup(m, 28672, 4096, "fp8_row").hit for m in (*range(1, 5000), 10**6))
    assert sum(path.stat().st_size for path in RECORDINGS.iterdir()) < 5e6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("sweep",), "name one workload"),
        (("sweep", "--model", "llama-9b"), "no such preset"),
        (("sweep", "--weight", "48x4096", "--op", "bf16"), "no recording"),
        (("sweep", "--weight", "40x4096", "--op", "fp8_row"), "multiples of 16"),
        (("sweep", "--weight", "4096", "--op", "bf16"), "NxK"),
        ((*REPLAY, "--device", "l40s"), "no recorded trials for l40s"),
        ((*REPLAY, "--tp", "3"), "3"),
        ((*REPLAY, "--m", "0"), "--m"),
        ((*REPLAY, "--op", "int8"), "unknown op"),
        ((*REPLAY, "--budget", "soon"), "length of time"),
        ((*REPLAY, "--name", "../x"), "not a table name"),
        ((*REPLAY, "--backend", "cutlass"), "unknown backend"),
        ((*REPLAY, "--backend", "triton"), "no recorded trial"),
        ((*REPLAY, "--gpus", "all"), "needs an NVIDIA GPU"),
        ((*REPLAY, "--out", __file__), "cannot be written"),
        ((*REPLAY, "--push"), "needs a server"),
        (("sweep", "--from-misses", "absent.jsonl"), "absent.jsonl"),
        (("bench",), "needs an NVIDIA GPU"),
        (("verify", "llama_8b_fp8"), "needs an NVIDIA GPU"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(cli, private_home, arguments, cause):
    status, _, err = cli(*arguments)
    assert (status, err.count("\n"), list(private_home.iterdir())) == (2, 1, [])
    assert cause in err


def test_replayed_rows_never_replace_real_ones(cli, tmp_path):
    write_table(table(row(), name="llama_8b_fp8"), tmp_path)
    assert "would replace real ones" in cli(*REPLAY, "--out", tmp_path).err
    assert "which dispatch reads" in cli(*REPLAY, "--out", user_tables_dir()).err


def test_a_sweep_into_an_imported_table_is_refused_before_it_starts(cli, tmp_path):
    write_table(table(row(), name="llama_8b_fp8", opt_in=True), tmp_path)
    assert "is opt-in" in cli(*REPLAY, "--out", tmp_path).err


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_sweeps_into_one_table_all_survive_and_a_stopped_one_goes_on(cli, tmp_path, stop):
    ops, path = (
        ["fp8_row", "fp8_row_fast", "fp8_tensor", "fp8_tensor_fast"],
        tmp_path / "h100-sxm" / "llama_8b_fp8.json",
    )
    commands = [[*REPLAY, "--op", op, "--out", tmp_path, "--json", *["--m", "1"] * (op != ops[0])] for op in ops]
    commands = commands if stop == signal.SIGKILL else commands[:1]
    sweeps = [
        subprocess.Popen([sys.executable, "-m", "tuner", *command], stdout=subprocess.DEVNULL, preexec_fn=hear_ctrl_c)
        for command in commands
    ]
    finished = wait_until(lambda: path.exists() and [each for each in read_table(path).rows if each.op == ops[0]])
    sweeps[0].send_signal(stop)
    assert [sweep.wait() for sweep in sweeps] == [-9 if stop == signal.SIGKILL else 130, 0, 0, 0][: len(sweeps)]
    report = json.loads(cli(*commands[0]).out)
    assert 0 < report["resumed"] < report["buckets"]
    rows = read_table(path).rows
    assert all(each in rows for each in finished)
    assert len({each.key for each in rows}) == 4 * len(commands)


def test_misses_are_swept_for_this_gpu(cli, tmp_path):
    lines = [
        {"device": "h100", "op": "fp8_row", "m": 40, "n": 4096, "k": 4096, "curable": True},
        {"device": "l40s", "op": "fp8_row", "m": 1, "n": 4096, "k": 4096, "count": 3},
        {"device": "cpu", "op": "float32", "m": 1, "n": 8, "k": 8, "curable": False, "reason": "no kernels"},
    ]
    (tmp_path / "misses").write_text("\n".join(map(json.dumps, lines)))
    status, out, err = cli("sweep", "--from-misses", tmp_path / "misses", "--json")
    rows = read_table(json.loads(out)["path"]).rows
    assert (status, rows[0].m_min, rows[-1].m) == (0, 33, 64)
    assert "skipped 3 that cannot be tuned: missed on l40s" in err
    assert "skipped 1 that cannot be tuned: no kernels" in err


@pytest.mark.parametrize(
    ("builds", "expected"),
    [
        ([Built(), Built("it spills", too_large=True)], 0),
        ([Built(), Built("NVRTC failed")], 1),
        ([Built("it spills", too_large=True)], 1),
    ],
)
def test_compile_only_fails_on_a_fault_but_not_on_some_spills(cli, monkeypatch, builds, expected):
    answers = itertools.cycle(builds)

    def submit(*_):
        (future := Future()).set_result(next(answers))
        return future

    monkeypatch.setattr(Builder, "submit", submit)
    assert cli("sweep", "--device", "h100", "--compile-only", "--op", "fp8_row", "--m", "16").status == expected


def test_compile_only_needs_no_gpu(cli):
    status, out, _ = cli(
        "sweep", "--device", "l40s", "--compile-only", "--op", "fp8_row", "--m", "16", "--trials", "3", "--json"
    )
    report = json.loads(out)
    assert (status, report["rejected"]) == (0, 0)
    assert report["compiled"] >= 3
    assert 0 < report["max_shared_bytes"] <= 99 << 10


def test_named_values_of_m_replace_a_files(cli, tmp_path):
    (tmp_path / "shapes").write_text("M,N,K,op\n1,4096,4096,fp8_row")
    rows = read_table(json.loads(cli("sweep", "--shapes", tmp_path / "shapes", "--m", 64, "--json").out)["path"]).rows
    assert (rows[0].m_min, rows[-1].m) == (33, 64)


def test_with_no_gpu_the_recorded_misses_are_tuned_and_the_rest_are_named(cli, tmp_path):
    sizes = [(16, 4096), (13, 4096), (16, 48), (50_000, 4096)]
    append_misses(
        path := tmp_path / "misses.jsonl", [Miss(device="h100", op="fp8_row", m=m, n=n, k=4096) for m, n in sizes]
    )
    status, out, err = cli("sweep", "--from-misses", path, "--trials", 2, "--out", tmp_path, "--json")
    assert (status, "2 of 3 buckets have no recording" in err) == (0, True), err
    assert [each["n"] for each in json.loads(out)["shapes"]] == [4096]


def test_a_full_disk_is_named_by_the_folder_of_the_studies(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.search.studies._Journal.flush", lambda _: Path("/dev/full").write_text("x"))
    status, _, err = cli(*REPLAY, "--out", tmp_path)
    assert (status, bool(re.search(r"error: /.*studies.*: No space left", err))) == (2, True), err
