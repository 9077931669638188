"""`tuner bench --engine` against a stand-in server, and the arithmetic of its loads."""

import json
import re
import statistics
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tuner.cli import engine_bench
from tuner.engines import serving
from tuner.engines.adapters import write_adapter
from tuner.engines.clients import Reply, figures
from tuner.engines.engine_options import as_flags
from tuner.engines.sglang_launch import leave_answer
from tuner.engines.traffic import PROMPTS, REPLIES, Lengths, Traffic
from tuner.engines.vllm_server import VllmServer

SMALL = ("--prompt-tokens", "5:20", "--reply-tokens", "2-6", "--work", "0.02", "--rounds", "3")


@pytest.fixture
def bench(cli, monkeypatch, tmp_path):
    arguments = VllmServer.arguments
    monkeypatch.setattr(
        VllmServer, "arguments", lambda *given: ["tests.tuner.engines.fake_server", *arguments(*given)[1:]]
    )
    monkeypatch.setattr(engine_bench, "installed_engines", lambda: {"vllm": "0.0"})
    monkeypatch.setattr(engine_bench, "choose_gpus", lambda *_: [SimpleNamespace(name="GPU", uuid="none", index=0)])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    return lambda *more: cli("bench", "--engine", "vllm", "--model", "llama-8b-fp8", "--logs", str(tmp_path), *more)


def logs_in(folder):
    return {path.stem: path.read_text() for path in folder.glob("*/*.log")}


def assert_no_worker_is_left(logs):
    for log in logs.values():
        (pid,) = re.findall(r"^worker (\d+)", log, re.MULTILINE)
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True, check=False).stdout
        assert state.strip()[:1] in ("", "Z")


@pytest.mark.parametrize("together", [(), ("--together",)])
def test_all_sides_get_the_same_fresh_requests_and_the_users_flags(bench, tmp_path, monkeypatch, together):
    monkeypatch.setenv("TUNER_VLLM_OPTIONS", '{"max_num_seqs": 32}')
    more = ("--m", "1", "--clients", "4", "--load", "2x30x3", "--same-graphs", "--plant-scale", "1.5", "--json")
    status, out, _ = bench(*SMALL, *more, *together, "--", "--enforce-eager")
    report, logs = json.loads(out), logs_in(tmp_path)
    assert (status, report["outputs_agree"], report["hit_share"], report["failures"]) == (0, True, 0.75, [])
    assert [(each["scale"], each["agree"]) for each in report["planted"]] == [(1.5, False)]
    assert [each["load"] for each in report["loads"]] == ["1x5:20x2-6", "4x5:20x2-6", "2x30x3"]
    for load in report["loads"]:
        assert {side: len(own["rounds"]) for side, own in load["sides"].items()} == dict.fromkeys(logs, 3)
    assert ["ttft_ms" in own["gains"] for own in report["loads"][0]["sides"].values()] == [False, True, True]
    for side, switch in {"without": "0", "graphs": "graphs", "with": "1"}.items():
        command = logs[side].partition("\n")[0]
        assert re.search(f"^DISPATCH_ENABLE={switch} .*--max-num-seqs 32 --enforce-eager --host 127.0.0.1 ", command)
        assert [flag in command for flag in ("--kv-cache-memory", "--gpu-memory", "--max-model")] == [
            bool(together)
        ] * 3
    stock, *others = (sorted(re.findall(r"^request (\[.*\]) (\d+)", log, re.MULTILINE)) for log in logs.values())
    assert others == [stock, stock]
    assert len(dict(stock)) == len(stock) > 50
    assert_no_worker_is_left(logs)


@pytest.mark.parametrize("tune", ["1", "0"])
def test_a_server_that_may_tune_has_started_before_the_others_do(bench, monkeypatch, tune):
    monkeypatch.setenv("DISPATCH_TUNE", tune)
    status, _, err = bench(*SMALL, "--m", "1", "--together")
    expected = ["with the plugin", "without the plugin"] if tune == "1" else ["without the plugin, and with the plugin"]
    assert (status, re.findall(r"Starting the server (.*)\.", err)) == (0, expected)


@pytest.mark.parametrize("name", ["without.log", "so-far.json"])
def test_a_full_disk_is_named_by_the_file_that_the_bench_was_writing(bench, monkeypatch, name):
    def on_full_disk(kind, setup, experiment, check, logs, tell):
        (logs / name).symlink_to("/dev/full")
        return serving.ServingComparison(kind, setup, experiment, check, logs, tell)

    monkeypatch.setattr(engine_bench, "ServingComparison", on_full_disk)
    status, _, err = bench(*SMALL, "--clients", "1")
    assert (status, f"/{name}: No space left" in err) == (2, True), err


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
def test_a_full_disk_is_named_by_the_adapters_file(tmp_path, name):
    (tmp_path / name).symlink_to("/dev/full")
    with pytest.raises(OSError, match=f"No space left.*/{name}"):
        write_adapter(tmp_path, {"layers.0.q_proj": (16, 16)}, 8, 0)


def test_a_full_disk_is_named_by_a_workers_answer(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 3)
    (tmp_path / "000003").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*/000003"):
        leave_answer(str(tmp_path), {})


def test_wrong_outputs_exit_with_1(bench):
    status, out, _ = bench(*SMALL, "--clients", "1", "--", "--fault", "wrong")
    assert (status, out.count("DISAGREE"), "tokens/s" in out) == (1, 6, True)


def test_a_planted_fault_that_is_missed_exits_with_1(bench):
    status, out, _ = bench(*SMALL, "--clients", "1", "--plant-scale", "1")
    assert (status, "MISSED" in out, "DISAGREE" in out) == (1, True, False)


@pytest.mark.parametrize(
    ("fault", "cause", "agree"), [("dies", "exited with status 3", None), ("short", "a reply of 13 tokens", True)]
)
def test_a_load_that_fails_leaves_the_others_in_the_report(bench, tmp_path, monkeypatch, fault, cause, agree):
    monkeypatch.setattr(serving.ServingComparison, "_warm_up", lambda *_: None)
    status, out, _ = bench(*SMALL, "--load", "2", "--load", "1x9x13", "--json", "--", "--fault", fault)
    report = json.loads(out)
    assert (status, report["outputs_agree"], cause in report["failures"][0]) == (1, agree, True)
    assert report["loads"][0]["sides"]["with"]["gains"]["tokens_per_s"]["ratio"] > 0
    assert "with" not in report["loads"][1]["sides"]
    assert json.loads(Path(report["logs"], "so-far.json").read_text())["loads"] == report["loads"]
    assert_no_worker_is_left(logs_in(tmp_path))


@pytest.mark.parametrize(("fault", "cause"), [("full", "CUDA out of memory"), ("no-plugin", "the plugin did not load")])
def test_a_server_that_cannot_be_measured_is_named(bench, tmp_path, fault, cause):
    status, out, err = bench(*SMALL, "--", "--fault", fault)
    assert (status, out, cause in err, "with.log" in err) == (1, "", True, True)
    assert_no_worker_is_left(logs_in(tmp_path))


def test_a_server_ends_with_a_bench_that_is_killed(tmp_path):
    script = """import os, pathlib, sys, time
from tuner.engines import model_setup, vllm_server
vllm_server.VllmServer.arguments = lambda *_: ["tests.tuner.engines.fake_server"]
logs = pathlib.Path(sys.argv[1])
server = vllm_server.VllmServer(model_setup.setup_of("llama-8b-fp8", tp=1, layers=1), "with", logs)
while not server.is_ready():
    time.sleep(0.1)
os.kill(os.getpid(), 9)"""
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[3], check=False)
    (pid,) = re.findall(r"^worker (\d+)", (tmp_path / "with.log").read_text(), re.MULTILINE)
    subprocess.run(["sh", "-c", f"while ps -o stat= -p {pid} | grep -qv Z; do sleep 0.1; done"], timeout=60, check=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--load", "0x5x5"), "a load is"),
        (("--load", "4x5x5x5"), "a load is"),
        (("--prompt-tokens", "200-50"), "a length is"),
        (("--clients", "2000"), "up to 1024"),
        (("--plant-scale", "nan"), "takes factors"),
        (("--work", "nan"), "--work"),
        (("--prefill", "512", "--together"), "does not go with --steps"),
        (("--agreement-text", "text.txt"), "a tokenizer"),
        (("--", "--host=0.0.0.0"), "leave out --host"),
        (("enforce-eager",), "unexpected argument"),
    ],
)
def test_bad_input_is_named_before_a_server_starts(bench, tmp_path, arguments, cause):
    status, _, err = bench(*arguments)
    assert (status, cause in err, logs_in(tmp_path)) == (2, True, {})


def test_python_arguments_become_flags():
    options = {"a_b": True, "off": False, "none": None, "sizes": [1, 2], "config": {"n": 3}, "name": "x"}
    flags = ["--a-b", "--no-off", "--sizes", "1", "2", "--config", '{"n": 3}', "--name", "x"]
    assert as_flags(options, negatable=True) == flags
    assert as_flags(options, negatable=False) == flags[:1] + flags[2:]


def test_the_usual_lengths():
    prompts, replies = PROMPTS.typical(), REPLIES.typical()
    assert (round(statistics.median(prompts)), max(prompts), min(replies), max(replies)) == (600, 2500, 50, 200)
    assert Traffic.parse("16x8000", PROMPTS, REPLIES) == Traffic(16, Lengths(8000, 8000), REPLIES)


@pytest.mark.parametrize("clients", [16, 64, 256])
def test_clients_come_and_go_throughout_a_round_and_end_together(clients):
    plan = (load := Traffic(clients)).plan(1, 1000, "seed")
    (steps,) = {sum(each.reply_tokens for each in own) for own in plan}
    returns = [own[0].reply_tokens for own in plan if len(own) > 1]
    assert len(set(returns)) > 10
    assert 0.7 < (sum(map(len, plan)) - clients) / (clients * (steps - min(returns)) / 125) < 1.3
    assert sum(len(own[0].prompt) + own[0].reply_tokens for own in plan) < load.kv_tokens
    assert max(len(each.prompt) + each.reply_tokens for own in plan for each in own) <= load.longest


def test_the_opening_burst_is_left_out_of_the_figures():
    early = [Reply(0, [4, 10, 11, 12], 4), Reply(12, [13, 14], 2)]
    late = [Reply(0, [10, 11], 3), Reply(11, [13, 14], 2)]  # one of its events holds two tokens
    expected = {"tokens_per_s": 8 / 4, "ttft_ms": 1500, "tpot_ms": 5000 / 6, "requests": 2, "seconds": 4}
    assert figures([early, late]) == pytest.approx(expected | {"median_ttft_ms": 1500})
    alone = figures([[Reply(0, [2], 1), Reply(2, [3], 1)]])
    assert [alone[name] for name in serving.MEASURES] == [2 / 3, 1500, None]


def test_a_gain_is_above_1_in_every_measure():
    stock, ours = {"tokens_per_s": 100, "ttft_ms": 30, "tpot_ms": 8}, {"tokens_per_s": 120, "ttft_ms": 20, "tpot_ms": 4}
    gains = serving._summarise(Traffic(1), {"with": [ours] * 2, "without": [stock] * 3})["sides"]["with"]["gains"]
    assert [each["ratio"] for each in gains.values()] == pytest.approx([1.2, 1.5, 2])
    assert gains["ttft_ms"]["noise"] is None  # two rounds do not tell
