"""Dense layers in vLLM's Python: its own loader, layers and compiler, with our stand-in launch."""

import json
import logging
import multiprocessing
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.dispatch.integrations.vllm import vllm_on_cpu  # before vLLM chooses a platform

# isort: split
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.model_loader import get_model_loader, reload
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor.uniproc_executor import UniProcExecutor

import dispatch
from dispatch.integrations import coverage
from dispatch.integrations.vllm import dense_layers, fp8_kernels, kernel_classes
from dispatch.integrations.worker import WORKER
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints, engine_kernels
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS, FORMATS, assert_close
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.vllm.workers import COMPILED, check_layers, forward, start
from tuner.engines.base import Setup
from tuner.engines.vllm import VllmEngine, use_file_store
from tuner.engines.weights import fill_randomly
from tuner.workloads import from_model
from tuning_tables import Op

FP8_KERNELS = {"row": "cutlass", "tensor": "cutlass", "compressed-tensor": "cutlass", "block": "deep_gemm"}


@pytest.mark.parametrize("form", FORMATS)
def test_every_layer_hits_and_a_miss_runs_vllms_kernel(tmp_path, form, caplog):
    expected = checkpoints.write(tmp_path, form)
    tune(checkpoints.weights_of(form), "vllm")
    worker = start(tmp_path)
    check_layers(worker, expected)
    assert (dispatch.stats().hits, dispatch.stats().misses, engine_kernels.gemms()) == (DENSE_LAYERS, 0, [])
    check_layers(worker, expected, m=70)
    assert engine_kernels.gemms() == ([FP8_KERNELS[form]] * (DENSE_LAYERS - 1) if form in FP8_KERNELS else [])
    report = worker.gemm_dispatch_report()
    assert [report[key] for key in ("layers", "layers_hit", "hits", "misses")] == [DENSE_LAYERS] * 4
    worker.compile_or_warm_up_model()
    assert f"{DENSE_LAYERS} of {DENSE_LAYERS} dense layers hit" in caplog.text


@pytest.mark.parametrize("form", ["bf16", "row", "block"])
def test_the_compiled_model_hits_and_so_does_its_cached_copy(tmp_path, form):
    checkpoints.write(tmp_path, form)
    tune(checkpoints.weights_of(form), "vllm")
    worker = start(tmp_path, compilation_config=COMPILED)
    with set_current_vllm_config(worker.vllm_config):
        missed, hit = forward(worker, 70), forward(worker, 7)
    assert (coverage.report()["hits"], coverage.report()["misses"]) == (DENSE_LAYERS, DENSE_LAYERS)
    assert len(engine_kernels.gemms()) == (DENSE_LAYERS - 1) * (form in FP8_KERNELS)
    assert_close(hit, missed[:7], 0.03)
    torch._dynamo.reset()
    worker = start(tmp_path, compilation_config=COMPILED)
    with set_current_vllm_config(worker.vllm_config):
        assert torch.equal(forward(worker, 7), hit)
    assert coverage.report()["hits"] == DENSE_LAYERS
    assert_close(hit, forward(start(tmp_path, linear_backend="cutlass"), 7), 0.1)
    assert coverage.report()["hits"] == 0


def test_a_checkpoint_that_vllm_quantizes_as_it_loads_hits_the_ops_that_the_tuner_lists(tmp_path):
    expected = checkpoints.write(tmp_path, "bf16")
    shapes = from_model(str(tmp_path), engine="vllm", quantization="fp8").shapes
    tune([(each.op, each.n, each.k) for each in shapes], "vllm")
    worker = start(tmp_path, quantization="fp8")
    for m in (1, 5):
        check_layers(worker, expected, m)
    assert (dispatch.stats().hits, dispatch.stats().misses, engine_kernels.gemms()) == (2 * DENSE_LAYERS, 0, [])
    assert {call.op for call in stand_in.launched} == {each.op for each in shapes}


def test_the_report_says_why_layers_did_not_hit(tmp_path, caplog):
    expected = checkpoints.write(tmp_path, "row")
    head, first, second, *_ = checkpoints.weights_of("row")
    tune([head, first], "vllm")
    tune([second], "vllm", lost=True)
    worker = start(tmp_path)
    assert coverage.report()["reasons"] == {"no call has reached it": DENSE_LAYERS}
    check_layers(worker, expected)
    report = coverage.report()
    assert (report["layers_hit"], report["hits"], report["misses"], sum(report["reasons"].values())) == (3, 3, 6, 6)
    assert any("vllm" in reason for reason in report["reasons"])
    worker.compile_or_warm_up_model()
    assert all(reason in caplog.text for reason in report["reasons"])


@pytest.mark.parametrize("on_miss", [None, "torch"])
def test_an_untuned_layer_between_two_winners_runs_our_kernel_unless_told_not_to(tmp_path, monkeypatch, on_miss):
    if on_miss:
        monkeypatch.setenv("DISPATCH_ON_MISS", on_miss)
    expected = checkpoints.write(tmp_path, "row")
    tune([(Op.FP8_ROW_FAST, n, checkpoints.HIDDEN) for n in (1024, 2048)], "vllm")  # qkv lies between them
    check_layers(start(tmp_path), expected)
    guessed = 0 if on_miss else checkpoints.LAYERS
    assert engine_kernels.gemms() == ["cutlass"] * (DENSE_LAYERS - 1 - guessed)
    assert (coverage.report()["hits"], coverage.report()["misses"]) == (0, DENSE_LAYERS)


@pytest.mark.parametrize("form", ["bf16", "row", "tensor", "block"])
def test_the_benchmarks_random_weights_repeat_and_give_varied_tokens(tmp_path, form):
    logits = []
    for seed in (0, 1):
        checkpoints.write(tmp_path, form, seed)
        worker = start(tmp_path)
        fill_randomly(worker.get_model())
        logits.append(forward(worker, 16))
    assert torch.equal(*logits)
    assert logits[0].isfinite().all()
    assert len(logits[0].argmax(1).unique()) > 8


@pytest.mark.parametrize("form", ["bf16", "row", "block"])
def test_reloaded_and_moved_weights_are_used(tmp_path, form):
    expected = checkpoints.write(tmp_path, form)
    tune(checkpoints.weights_of(form), "vllm")
    worker = start(tmp_path)
    check_layers(worker, expected)
    model, expected = worker.get_model(), checkpoints.write(tmp_path, form, seed=1)
    with set_current_vllm_config(worker.vllm_config), torch.compiler.set_stance("force_eager"):
        reload.initialize_layerwise_reload(model)
        model.load_weights(get_model_loader(worker.load_config).get_all_weights(worker.model_config, model))
        reload.finalize_layerwise_reload(model, worker.model_config)
    check_layers(worker, expected)
    for parameter in model.parameters():
        before, parameter.data = parameter.data, parameter.data.clone()
        before.zero_()
    check_layers(worker, expected)
    assert coverage.report()["hits"] == 3 * DENSE_LAYERS


@pytest.mark.parametrize(
    ("raced", "ran"),
    [
        ("vllm", ["flashinfer", "deep_gemm"]),  # as 0.2.0 stored a race with DeepGEMM
        ("vllm/flashinfer", ["deep_gemm", "deep_gemm"]),
        ("vllm/cutlass", ["flashinfer", "deep_gemm", "deep_gemm"]),
    ],
)
def test_a_row_displaces_flashinfer_or_deep_gemm_only_if_it_beat_that_kernel(tmp_path, flashinfer, raced, ran):
    expected, name = checkpoints.write(tmp_path, "block"), "model.layers.0.mlp.down_proj"
    tune(checkpoints.weights_of("block"), raced)
    worker = start(tmp_path)
    assert type(dense_layers.fp8_kernel(worker.get_model().get_submodule(name))) is kernel_classes.FLASHINFER
    for m in (31, 32, 70):
        check_layers(worker, {name: expected[name]}, m)
    assert (engine_kernels.gemms(), coverage.report()["hits"]) == (ran, 3 - len(ran))


@pytest.mark.parametrize(("raced", "hits"), [("vllm/cutlass", DENSE_LAYERS), ("vllm/deep_gemm", 1)])
def test_disabling_deep_gemm_makes_cutlass_the_fallback_and_the_rival(tmp_path, monkeypatch, raced, hits):
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", kernel_classes.DEEP_GEMM.__name__)
    expected = checkpoints.write(tmp_path, "block")
    tune(checkpoints.weights_of("block"), raced)
    worker = start(tmp_path)
    check_layers(worker, expected)
    check_layers(worker, expected, m=70)
    assert (coverage.report()["hits"], engine_kernels.gemms()) == (hits, ["cutlass"] * (2 * DENSE_LAYERS - 1 - hits))


@pytest.mark.parametrize(
    ("variables", "options", "left", "reason"),
    [
        ({"VLLM_BATCH_INVARIANT": "1"}, {}, DENSE_LAYERS, "VLLM_BATCH_INVARIANT"),
        ({}, {"linear_backend": "cutlass"}, DENSE_LAYERS, "--linear-backend"),
        ({"VLLM_DISABLED_KERNELS": kernel_classes.CUTLASS.__name__}, {}, DENSE_LAYERS - 1, "Torch"),
        ({"VLLM_DISABLED_KERNELS": "GemmDispatchFP8LinearKernel"}, {}, DENSE_LAYERS - 1, "VLLM_DISABLED_KERNELS"),
    ],
)
def test_vllms_switches_are_honoured(tmp_path, monkeypatch, variables, options, left, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    checkpoints.write(tmp_path, "tensor")
    start(tmp_path, **options)
    assert [count for text, count in coverage.report()["reasons"].items() if reason in text] == [left]
    assert ("DISPATCH_ENABLE" in envs.compile_factors()) == (left < DENSE_LAYERS)


def test_a_router_hits_unless_its_output_is_fp32(tmp_path):
    checkpoints.write(tmp_path, "bf16")
    tune([("bf16", 64, 256)], "vllm")
    config = start(tmp_path).vllm_config
    with set_current_vllm_config(config):
        routers = [GateLinear(256, 64, out_dtype=out, params_dtype=torch.bfloat16) for out in (None, torch.float32)]
    WORKER.coverage.clear()
    coverage.take_over("vllm", dense_layers.plan_layers(routers, config))
    x, weight = torch.randn(20, 256).bfloat16(), routers[0].weight.normal_()
    assert_close(routers[0](x)[0], x @ weight.T, 0.01)
    assert (coverage.report()["hits"], coverage.report()["reasons"]) == (1, {"it is a router with fp32 output": 1})


def test_rays_workers_get_our_variables_and_the_cache_key_does_not(tmp_path, monkeypatch):
    secrets = {"DISPATCH_TOKEN": "secret", "TUNER_TOKEN": "secret", "DISPATCH_MISS_FILE": str(tmp_path / "secret")}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    checkpoints.write(tmp_path, "bf16")
    start(tmp_path)
    assert {"DISPATCH_ENABLE", *secrets} <= get_env_vars_to_copy()
    assert "DISPATCH_ENABLE" in envs.compile_factors()
    assert "secret" not in str(envs.compile_factors())


def test_a_changed_kernel_class_gets_one_warning_and_no_change(tmp_path, monkeypatch, caplog):
    kernel = kernel_classes.CUTLASS
    original = kernel.apply_scaled_mm
    monkeypatch.setattr(kernel, "apply_scaled_mm", lambda self, novelty=None, **rest: original(self, **rest))
    expected = checkpoints.write(tmp_path, "row")
    tune(checkpoints.weights_of("row"), "vllm")
    worker = start(tmp_path)
    check_layers(worker, expected)
    worker.compile_or_warm_up_model()
    assert [each.levelno for each in caplog.records if each.name == "plugin"] == [logging.WARNING]
    assert (dispatch.stats().hits, dispatch.stats().misses) == (0, 0)
    assert "DISPATCH_ENABLE" not in envs.compile_factors()


@pytest.mark.parametrize(
    ("op", "kernel"),
    [(Op.FP8_ROW_FAST, "cutlass"), *((Op.FP8_BLOCK, each) for each in ("cutlass", "deep_gemm", "flashinfer"))],
)
def test_the_tuners_rival_is_the_kernel_that_a_miss_runs(flashinfer, op, kernel):
    a, weight, scale_a, scale_w, expected = engine_kernels.operands(op)
    rival = fp8_kernels.rival_gemm(op, a, weight, scale_a, scale_w, torch.bfloat16, kernel)
    assert_close(rival(weight.clone()), expected, 0.01)
    assert engine_kernels.ran[-1] == kernel
    assert fp8_kernels.rival_gemm(Op.FP8_ROW, a, weight, scale_a, scale_w, torch.bfloat16, kernel) is None
    assert fp8_kernels.rival_gemm(Op.BF16, a, weight, None, None, torch.bfloat16, kernel) is None
    assert fp8_kernels.version() == sys.modules["vllm"].__version__


def test_the_bench_gives_vllm_a_store_that_opens_no_port():
    use_file_store()
    executor = SimpleNamespace(vllm_config=SimpleNamespace(device_config=SimpleNamespace(device="cpu")))
    assert UniProcExecutor._distributed_args(executor)[0].startswith("file://")


def test_vllms_log_stays_out_of_a_commands_json():
    script = """from tuner.cli.app import main
try:
    main(["tables", "--json"])
finally:
    from vllm.logger import init_logger
    init_logger("vllm.test").warning("late")"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert json.loads(ran.stdout)
    assert "late" in ran.stderr


def run_shard(folder, rank):
    with pytest.MonkeyPatch.context() as monkeypatch, torch.no_grad():
        stand_in.install(monkeypatch)
        worker = start(folder, rank, tensor_parallel_size=2, distributed_executor_backend="mp")
        worker.get_model().model.embed_tokens.use_fused_embedding = False  # a CUDA kernel
        logits, report = forward(worker, 7), coverage.report()
        worker.compile_or_warm_up_model()
        worker.compilation_config.pass_config = SimpleNamespace(fuse_gemm_comms=True)  # newer releases dropped it
        plans = dense_layers.plan_layers([worker.get_model()], worker.vllm_config)
        left = [plan for plan in plans.values() if isinstance(plan, str)]
        return logits.float().numpy(), report, left


def test_two_shards_hit_and_stand_aside_for_fused_communication(tmp_path, capfd):
    checkpoints.write(tmp_path / "whole", "row")
    checkpoints.write(tmp_path, "row")
    tune(checkpoints.weights_of("row", shards=2), "vllm")
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        shards = pool.starmap_async(run_shard, [(tmp_path, 0), (tmp_path, 1)], chunksize=1).get(300)
    printed = "".join(capfd.readouterr())
    assert printed.count(f"{DENSE_LAYERS} of {DENSE_LAYERS} dense layers hit") == 2, printed
    expected = forward(start(tmp_path / "whole"), 7)
    for logits, report, left in shards:
        assert_close(torch.from_numpy(logits), expected, 0.1)
        assert (report["hits"], report["misses"]) == (DENSE_LAYERS, 0)
        assert ["fuse_gemm_comms" in reason for reason in left] == [True] * (DENSE_LAYERS - 1)


@pytest.mark.parametrize(
    ("prefill", "options", "flags", "largest"),
    [
        (2048, {}, (), 512),
        (768, {"max_cudagraph_capture_size": 1024}, (), 1024),
        (0, {"compilation_config": {"custom_ops": ["all"]}}, ("--max-cudagraph-capture-size", "8"), 8),
    ],
)
def test_the_bench_has_a_servers_graphs_and_the_users_arguments(
    tmp_path, monkeypatch, prefill, options, flags, largest
):
    def stop_before_the_workers(engine_args, **_):
        raise StopIteration(engine_args.create_engine_config())

    checkpoints.write(tmp_path, "bf16")
    monkeypatch.setenv("DISPATCH_ENABLE", "0")
    monkeypatch.setenv("DISPATCH_GRAPH_TOKENS", "0")  # an earlier test has left the plugin in this process
    monkeypatch.setenv("TUNER_VLLM_OPTIONS", json.dumps(options))
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(vllm_on_cpu.StandInPlatform, "support_static_graph_mode", lambda _: True)
    monkeypatch.setattr(LLMEngine, "from_engine_args", stop_before_the_workers)
    setup = Setup(tmp_path, True, 1, 256, (1, 16), prefill, 1024, flags=flags)
    with pytest.raises(StopIteration) as stopped:
        VllmEngine(setup._replace(quantization=None if prefill else "fp8"))
    config = stopped.value.value
    assert max(config.compilation_config.cudagraph_capture_sizes) == largest
    assert (config.model_config.quantization or "").startswith("fp8") == (not prefill)
    assert ("all" in config.compilation_config.custom_ops) == ("compilation_config" in options)
