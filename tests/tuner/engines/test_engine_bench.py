"""Step timing against a made-up engine, and the setup of models for the bench."""

import json
import shutil
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from tuner.cli.engine_bench import print_report
from tuner.engines.agreement import Check
from tuner.engines.base import EngineError
from tuner.engines.gpu_busy_time import covered, end_profile, start_profile
from tuner.engines.model_setup import context_for, setup_of
from tuner.engines.step_timing import compare_steps
from tuner.engines.weights import fill_randomly
from tuning_tables import InputError


def setup_for(model="llama-8b-fp8", **options):
    return setup_of(str(model), **{"tp": None, "layers": None, "batches": (1, 16), "prefill": 2048} | options)


def compare(logs, fault=""):
    return compare_steps(
        "tests.tuner.engines.fake_engine", setup_for()._replace(flags=(fault,)), Check(1000), logs, print
    )


def test_each_load_is_timed_without_the_plugin_and_with_it(tmp_path):
    report = compare(tmp_path)
    assert [(each["load"], round(each["with_ms"], 2), round(each["speedup"], 3)) for each in report["loads"]] == [
        ("batch 1", 4.0, 1.25),
        ("batch 16", 64.0, 1.25),
        ("prefill of 2048", 20.48, 1.0),
    ]
    assert (report["outputs_agree"], report["hit_share"], report["failures"]) == (True, 0.75, [])
    assert (tmp_path / "with.log").read_text() == "starting\n"


def test_the_busy_time_of_a_prefill_is_given_where_there_is_a_profile(tmp_path):
    *decode, prefill = compare(tmp_path)["loads"]
    assert [prefill["busy"][name] for name in ("without_ms", "with_ms", "speedup")] == pytest.approx([12, 8, 1.5])
    unprofiled = compare(tmp_path, "unprofiled")["loads"]
    assert not any("busy" in each for each in (*decode, *unprofiled))


def test_kernels_that_overlap_count_once():
    assert covered([(10, 12), (0, 5), (1, 2), (4, 7)]) == 9


@pytest.mark.gpu
def test_a_profile_sees_the_gpu_work_and_not_wait():
    x = torch.randn(4096, 4096, device="cuda")
    start_profile()
    idle = end_profile()
    start_profile()
    x @ x
    assert end_profile() > idle == 0


def test_other_outputs_and_a_failed_start_are_told(tmp_path):
    assert compare(tmp_path, "wrong")["outputs_agree"] is False
    with pytest.raises(EngineError, match=r"with the plugin failed: RuntimeError: CUDA out of memory.*--layers"):
        compare(tmp_path, "full")
    with pytest.raises(EngineError, match="the plugin did not load"):
        compare(tmp_path, "no-plugin")


def test_an_engine_that_dies_leaves_the_steps_that_were_timed(tmp_path):
    report = compare(tmp_path, "dies")
    assert ([each["load"] for each in report["loads"]], report["outputs_agree"]) == (["batch 1"], None)
    assert "its process died" in report["failures"][0]


def test_the_report_says_which_of_the_kernels_asked_for_did_not_run(capsys):
    worker = {"layers": 9, "layers_hit": 9, "reasons": {}, "weights": [], "fused": {"product+adapters": 2}}
    worker |= {"lora": {"layers": 8, "layers_served": 2, "hits": 2, "misses": 0}, "engine_config_hits": 5}
    report = {"model": "m", "engine": "vllm", "version": "0", "card": "c", "weights": "random", "loads": []}
    report |= {"hit_share": 1.0, "workers": [worker], "loras": 8, "lora_rank": 16, "fusion": True}
    report |= {"mode": "steps", "agreement": None, "planted": [], "failures": []}
    warnings = ("no step was fused", "--lora-rank 16 --loras 8")
    print_report(report)
    out = capsys.readouterr().out
    assert all(each in out for each in ("2 of 8 LoRA layers", "5 of the experts' hits", *warnings))
    worker["fused"]["norm"], worker["lora"]["layers_served"] = 3, 8
    print_report(report)
    out = capsys.readouterr().out
    assert [each in out for each in ("3 norm", *warnings)] == [True, False, False]
    print_report(report | {"hit_share": 0, "model": "my model", "tp": 2, "quantization": "fp8"})
    assert "tuner sweep --engine vllm --model 'my model' --tp 2 --quantization fp8" in capsys.readouterr().out


def test_a_folder_with_weights_is_loaded_and_fewer_layers_get_random_ones(tmp_path):
    preset, model = setup_for(), tmp_path / "model"
    shutil.copytree(preset.folder, model)
    assert (preset.kv_bytes_per_token, preset.has_weights) == (128 << 10, False)
    (model / "model.safetensors").touch()
    assert setup_for(model)[:2] == (model, True)
    short = setup_for(model, layers=4, tp=2)
    assert (short.has_weights, short.kv_bytes_per_token) == (False, 8 << 10)
    assert json.loads((short.folder / "config.json").read_text())["num_hidden_layers"] == 4
    with pytest.raises(InputError, match="at most"):
        setup_for(model, layers=33)


def test_a_model_keeps_its_folder_and_context_from_run_to_run():
    assert setup_for().folder == setup_for().folder != setup_for(layers=4).folder
    assert [context_for(setup_for(), longest) for longest in (100, 2710, 8200, 131000)] == [4096, 4096, 16384, 131072]


@pytest.mark.parametrize(
    ("engine", "text", "cause"),
    [
        ("vllm", "--quantization fp8", "must be a JSON object"),
        ("sglang", '["triton"]', "must be a JSON object"),
    ],
)
def test_bad_arguments_for_an_engine_are_named_before_it_loads(monkeypatch, engine, text, cause):
    monkeypatch.setenv(variable := f"TUNER_{engine.upper()}_OPTIONS", text)
    with pytest.raises(InputError, match=f"{variable} {cause}"):
        import_module(f"tuner.engines.{engine}").start(setup_for())


def test_a_model_under_a_home_that_is_not_there_is_named():
    with pytest.raises(InputError, match="no such preset"):
        setup_for("~no_such_user/a/model")


def test_random_weights_are_the_same_in_both_engines_and_of_a_real_size():
    models = [torch.nn.ModuleDict({"up": torch.nn.Linear(64, 64), "ln": torch.nn.LayerNorm(64)}) for _ in range(2)]
    for model in models:
        fill_randomly(model)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    assert (round(models[0].up.weight.std().item(), 2), models[0].ln.weight.mean().item()) == (0.02, 1)


@pytest.mark.skipif(bool(find_spec("vllm")), reason="vLLM is installed")
def test_an_engine_that_is_not_installed_is_named(cli):
    status, _, err = cli("bench", "--engine", "vllm", "--model", "llama-8b-fp8")
    assert (status, "vllm is not installed" in err) == (2, True)
