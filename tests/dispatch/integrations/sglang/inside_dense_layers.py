"""Dense layers in SGLang's Python: its own plugin loader, weight loader and layers, with our stand-in launch."""

import logging
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.quantization import fp8, fp8_utils
from sglang.srt.managers.scheduler import Scheduler

import dispatch
from dispatch.backends import Call
from dispatch.integrations import coverage
from tests.builders import H100, L40S
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints, engine_kernels
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS, assert_close
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.sglang import sglang_on_cpu
from tests.dispatch.integrations.sglang.models import become_ready, call, check_layers, tuned_model
from tests.dispatch.integrations.sglang.sglang_on_cpu import start
from tests.tuner.cpu_racer import raced_on_cpu
from tuner.engines.base import Setup
from tuner.engines.sglang import SglangEngine
from tuner.workloads import from_model
from tuning_tables import Op
from tuning_tables.families import Adapters

# isort: split
from dispatch.integrations.sglang import (
    dense_layers,
    fp8_kernels,
)  # after the stand-ins, which these keep

FP8_KERNELS = {"row": "cutlass", "tensor": "cutlass", "compressed-tensor": "torch", "block": "deep_gemm"}


@pytest.mark.parametrize("form", ["bf16", "row", "block"])
def test_only_with_fusion_are_weights_read_early(tmp_path, form):
    for fusion in (True, False):
        dispatch.configure(fusion=fusion)
        stand_in.launched.clear()
        check_layers(*tuned_model(tmp_path, form))
        gemms = [each for each in stand_in.launched if isinstance(each, Call)]
        assert [each.constant_weights for each in gemms] == [fusion] * DENSE_LAYERS


@pytest.mark.parametrize("form", checkpoints.FORMATS)
def test_every_layer_hits_and_a_miss_runs_sglangs_kernel(tmp_path, form, caplog):
    model, expected = tuned_model(tmp_path, form)
    check_layers(model, expected)
    assert (dispatch.stats().hits, dispatch.stats().misses, engine_kernels.gemms()) == (DENSE_LAYERS, 0, [])
    check_layers(model, expected, m=70)
    assert engine_kernels.gemms() == ([FP8_KERNELS[form]] * (DENSE_LAYERS - 1) if form in FP8_KERNELS else [])
    assert [coverage.report()[key] for key in ("layers", "layers_hit", "hits", "misses")] == [DENSE_LAYERS] * 4
    become_ready()
    assert f"{DENSE_LAYERS} of {DENSE_LAYERS} dense layers hit" in caplog.text


@pytest.mark.parametrize("form", ["bf16", *FP8_KERNELS])
def test_compiled_layers_choose_their_row_when_they_run(tmp_path, form):
    model, expected = tuned_model(tmp_path, form)
    torch._dynamo.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    chosen = {name: expected[name] for name in ("model.layers.0.self_attn.qkv_proj", "lm_head")}
    check_layers(model, chosen, 70, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_layers(model, chosen, 5, compiled)
    assert (coverage.report()["hits"], coverage.report()["misses"]) == (2, 2)


@pytest.mark.parametrize("form", ["bf16", "block"])
def test_updated_weights_are_used(tmp_path, form):
    model, expected = tuned_model(tmp_path, form)
    check_layers(model, expected)
    expected = checkpoints.write(tmp_path, form, seed=1)
    model.load_weights(load_file(tmp_path / "model.safetensors").items())
    check_layers(model, expected)
    assert coverage.report()["hits"] == 2 * DENSE_LAYERS


@pytest.mark.parametrize("form", ["row", "tensor"])
def test_on_ada_only_a_precise_op_displaces_sglangs_kernel(tmp_path, monkeypatch, form):
    monkeypatch.setattr(dense_layers, "get_device_capability", lambda: (8, 9))
    model, expected = tuned_model(tmp_path, form)
    check_layers(model, expected)
    assert engine_kernels.gemms() == ["cutlass"] * (DENSE_LAYERS - 1)
    tune(checkpoints.weights_of(form, fp8_op="fp8_row"), "sglang")
    check_layers(model, expected)
    assert [call.op for call in stand_in.launched if call.op.is_fp8] == [Op.FP8_ROW] * (DENSE_LAYERS - 1)


@pytest.mark.parametrize(("limits", "op"), [(L40S, Op.FP8_ROW), (H100, Op.FP8_ROW_FAST)], ids=["ada", "hopper"])
def test_the_tuner_races_sglangs_cutlass_kernel_in_the_op_of_its_own_precision(monkeypatch, limits, op):
    monkeypatch.setattr("sglang.kernels.ops.gemm.fp8_scaled_mm", sglang_on_cpu.fp8_scaled_mm)
    assert raced_on_cpu(monkeypatch, op, limits) == ["sglang/cutlass"]
    assert bool(raced_on_cpu(monkeypatch, Op.FP8_ROW, limits)) == (op is Op.FP8_ROW)


def test_deep_gemm_sees_each_weight_before_any_request(tmp_path, monkeypatch):
    seen = set()
    monkeypatch.setattr(fp8_utils.deep_gemm_wrapper, "gemm_nt_f8f8bf16", lambda _, w, *__, **___: seen.add(w[0].shape))
    tuned_model(tmp_path, "block")
    assert seen == {(n, k) for op, n, k in checkpoints.weights_of("block") if op == "fp8_block"}


def test_a_checkpoint_that_sglang_quantizes_as_it_loads_hits_the_ops_that_the_tuner_lists(tmp_path, monkeypatch):
    for module in (fp8, fp8_utils):
        monkeypatch.setattr(module, "per_token_group_quant_fp8", sglang_on_cpu.quantize_rows)
    expected = checkpoints.write(tmp_path, "bf16")
    shapes = from_model(str(tmp_path), engine="sglang", quantization="fp8").shapes
    tune([(each.op, each.n, each.k) for each in shapes], "sglang")
    check_layers(start(tmp_path, quantization="fp8"), expected)
    assert (dispatch.stats().hits, dispatch.stats().misses, engine_kernels.gemms()) == (DENSE_LAYERS, 0, [])
    assert {call.op for call in stand_in.launched} == {each.op for each in shapes}


def test_without_graphs_the_report_waits_for_the_first_batch(tmp_path, monkeypatch, caplog):
    model, expected = tuned_model(tmp_path, "bf16")
    monkeypatch.setattr(Scheduler, "run_batch", lambda _, m: check_layers(model, expected, m) or m)
    scheduler = become_ready()
    assert "dense layers" not in caplog.text
    assert [scheduler.run_batch(m) for m in (3, 4)] == [3, 4]
    assert caplog.text.count(f"{DENSE_LAYERS} of {DENSE_LAYERS} dense layers hit") == 1


@pytest.mark.parametrize(
    ("options", "left", "reason"),
    [
        ({"enable_deterministic_inference": True, "attention_backend": "triton"}, DENSE_LAYERS, "deterministic"),
        ({"enable_fp32_lm_head": True}, 1, "fp32"),
    ],
)
def test_sglangs_switches_are_honoured(tmp_path, options, left, reason):
    model, expected = tuned_model(tmp_path, "bf16", **options)
    check_layers(model, expected)
    assert [count for text, count in coverage.report()["reasons"].items() if reason in text] == [left]
    assert dispatch.stats().hits == DENSE_LAYERS - left


def test_a_chosen_fp8_backend_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(fp8_utils, "get_fp8_gemm_runner_backend", lambda: fp8_utils.Fp8GemmRunnerBackend.DEEP_GEMM)
    check_layers(*tuned_model(tmp_path, "block"))
    assert coverage.report()["reasons"] == {"--fp8-gemm-backend is deep_gemm": DENSE_LAYERS - 1}
    assert engine_kernels.gemms() == ["deep_gemm"] * (DENSE_LAYERS - 1)


def test_a_changed_method_gets_one_warning_and_no_change(tmp_path, monkeypatch, caplog):
    original = LogitsProcessor._compute_lm_head
    monkeypatch.setattr(LogitsProcessor, "_compute_lm_head", lambda *arguments: original(*arguments))
    check_layers(*tuned_model(tmp_path, "row"))
    become_ready()
    assert [each.levelno for each in caplog.records if each.name == "sglang.gemm_dispatch"] == [logging.WARNING]
    assert (dispatch.stats().hits, dispatch.stats().misses) == (0, 0)


@pytest.mark.parametrize(
    ("op", "kernel"), [(Op.FP8_ROW_FAST, "cutlass"), (Op.FP8_TENSOR, "torch"), (Op.FP8_BLOCK, "deep_gemm")]
)
def test_the_tuners_rival_is_the_kernel_that_a_miss_runs(op, kernel, monkeypatch):
    monkeypatch.setattr("sglang.kernels.ops.gemm.fp8_scaled_mm", sglang_on_cpu.fp8_scaled_mm)
    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(set_pdl=bool, fp8_gemm_nt=engine_kernels.deep_gemm))
    a, weight, scale_a, scale_w, expected = engine_kernels.operands(op)
    assert_close(
        fp8_kernels.rival_gemm(op, a, weight, scale_a, scale_w, torch.bfloat16)(weight.clone()), expected, 0.01
    )
    assert engine_kernels.ran[-1] == kernel
    assert fp8_kernels.rival_gemm(Op.FP8_TENSOR_FAST, a, weight, scale_a, scale_w, torch.bfloat16) is None
    assert fp8_kernels.version() == sys.modules["sglang"].__version__


@pytest.mark.parametrize("adapters", [None, Adapters(3, 16)])
def test_sglang_takes_the_benchs_arguments_and_the_users(tmp_path, monkeypatch, adapters):
    def stop_before_the_workers(*_, server_args, **__):
        raise StopIteration(server_args)

    checkpoints.write(tmp_path, "bf16")
    monkeypatch.setenv("TUNER_SGLANG_OPTIONS", '{"device": "cpu", "max_running_requests": 20}')
    monkeypatch.setenv("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "1")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(Engine, "_launch_subprocesses", stop_before_the_workers)
    monkeypatch.setattr(Engine, "shutdown", lambda _: None)
    with pytest.raises(StopIteration) as stopped:
        SglangEngine(Setup(tmp_path, True, 1, 256, (1, 16), 2048, 1024, adapters, flags=("--page-size", "4")))
    given = stopped.value.value
    assert (given.cuda_graph_bs_decode, given.max_running_requests) == ([1, 16], 20)
    assert (given.page_size, given.disable_prefill_cuda_graph) == (4, False)
    assert given.max_lora_rank == (adapters and adapters.lora_rank)


@pytest.mark.parametrize("asked", [False, True])
def test_single_hits_are_logged_only_on_request(tmp_path, monkeypatch, caplog, asked):
    caplog.set_level("INFO")  # as SGLang sets the root logger
    monkeypatch.setenv("DISPATCH_LOG", "info" * asked)
    check_layers(*tuned_model(tmp_path, "bf16"))
    assert ("hit: " in caplog.text) == asked
