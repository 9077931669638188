"""The simulation of one tensor-parallel rank, from the model's share to the bench's report."""

import json
from types import SimpleNamespace

import pytest

from dispatch.cuda import driver
from tuner.cli import engine_bench
from tuner.engines.model_setup import setup_of
from tuner.engines.one_rank import one_ranks_config
from tuner.engines.step_timing import compare_steps
from tuner.workloads import from_model
from tuning_tables import InputError
from tuning_tables.models.presets import find_preset

BENCH = ("bench", "--engine", "vllm", "--model", "llama-8b-fp8", "--tp", 4)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("model", "tp", "head_padding"),
    [
        ("llama-70b-fp8", 4, 0),
        ("llama-405b-fp8", 8, 32),
        ("llama-405b-fp8", 16, 48),
        ("qwen3-235b-fp8", 4, 32),
        ("deepseek-v3", 8, 32),
    ],
)
def test_the_share_has_the_gemms_of_one_rank(engine, model, tp, head_padding):
    setup = setup_of(model, tp=tp, layers=None, simulated_in=engine)
    assert (setup.tp, setup.simulated_tp, setup.has_weights) == (1, tp, False)
    assert setup.kv_bytes_per_token == setup_of(model, tp=tp, layers=None).kv_bytes_per_token
    share, real = from_model(str(setup.folder), engine=engine), from_model(model, tp=tp, engine=engine)
    expected = [(each.op, each.n + head_padding * (each.label == "head"), each.k, each.count) for each in real.shapes]
    assert [(each.op, each.n, each.k, each.count) for each in share.shapes] == expected


def test_special_tokens_stay_inside_the_smaller_vocabulary():
    config = {**find_preset("llama-8b-fp8").config, "pad_token_id": 128004, "eos_token_id": [128001, 128009]}
    share = one_ranks_config(config, 2, "vllm")
    assert (share["pad_token_id"], share["eos_token_id"], share["vocab_size"]) == (0, 0, 64128)


def test_a_model_whose_share_would_have_other_gemms_is_refused():
    config = {"model_type": "gpt2", "n_embd": 1024, "n_head": 16, "n_layer": 2, "vocab_size": 1024}
    with pytest.raises(InputError, match="cannot be simulated"):
        one_ranks_config(config, 2, "vllm")


@pytest.fixture
def setups(monkeypatch):
    """A host with one GPU and the made-up engine. The list gets each setup that is timed."""
    seen = []

    def with_fake_engine(_, setup, *others):
        seen.append(setup)
        return compare_steps("tests.tuner.engines.fake_engine", setup._replace(flags=("",)), *others)

    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(engine_bench, "installed_engines", lambda: {"vllm": "0"})
    monkeypatch.setattr(engine_bench, "usable_gpus", list)
    monkeypatch.setattr(engine_bench, "choose_gpus", lambda *_: [SimpleNamespace(name="A GPU")])
    monkeypatch.setattr(engine_bench, "crowding_warnings", lambda _: [])
    monkeypatch.setattr(engine_bench, "compare_steps", with_fake_engine)
    return seen


def test_the_bench_says_that_it_simulates_and_adds_the_stated_all_reduces(cli, capsys, setups):
    status, out, _ = cli(*BENCH, "--layers", 10, "--m", "1", "--all-reduce-us", 50, "--json")
    report, ((folder, _, tp, *_),) = json.loads(out), setups
    assert (status, tp, json.loads((folder / "config.json").read_text())["intermediate_size"]) == (0, 1, 3584)
    assert report["simulated"] == {"tp": 4, "all_reduces": 20, "start_us": 50, "gb_per_s": 200}
    decode, prefill = (each["with_all_reduces"] for each in report["loads"])
    assert (report["loads"][0]["speedup"], decode["speedup"]) == pytest.approx((5 / 4, 6 / 5), rel=1e-3)
    assert prefill["each_us"] == pytest.approx(50 + 2048 * 4096 * 2 / 2e5)
    engine_bench.print_report(report)
    printed = capsys.readouterr().out
    assert all(each in printed for each in ("Simulated: one rank's share at TP 4", "20 all-reduces", "1.200"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*BENCH, "--together"), "--together needs 4 GPUs"),
        ((*BENCH, "--all-reduce-us", "nan"), "all-reduce-us"),
        ((*BENCH[:-2], "--all-reduce-us", 0), "above the number of GPUs"),
        (("bench", "--all-reduce-us", 0), "goes with --engine"),
    ],
)
def test_options_that_do_not_suit_are_refused(cli, setups, arguments, cause):
    status, _, err = cli(*arguments)
    assert (status, cause in " ".join(err.split()), setups) == (2, True, [])
