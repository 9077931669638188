"""Layers of experts in vLLM's Python: its own loader, layers and Triton kernel, with our stand-in launch."""

import logging
import multiprocessing
from functools import partial

import pytest
import torch

from tests.dispatch.integrations.vllm.moe_workers import kernel_of, run_block, start  # before Triton and vLLM

# isort: split
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.model_loader import get_model_loader, reload
from vllm.v1.worker import workspace

import dispatch
from dispatch.backends import get_backend
from dispatch.backends.activations import Activation
from dispatch.integrations import coverage
from dispatch.integrations.vllm.experts_kernel import load_layer
from dispatch.integrations.worker import WORKER
from tests.dispatch import stand_in
from tests.dispatch.experts import call_moe, make_experts, make_tokens
from tests.dispatch.integrations import engine_kernels, moe_checkpoints
from tests.dispatch.integrations.checkpoints import assert_close
from tests.dispatch.integrations.engine_kernels import engine_calls
from tests.dispatch.integrations.moe_checkpoints import OPS, ROUTING, K, N, expert_counts, tokens
from tests.dispatch.integrations.rows import tune_experts
from tests.dispatch.integrations.tuned_engine import GROUP, launches, tune_engine, tuners_verdict
from tests.dispatch.integrations.vllm.workers import COMPILED, forward
from tuner.workloads import from_model
from tuning_tables import Op
from tuning_tables.configs.engine_moe import EngineMoeConfig
from tuning_tables.families import Routing
from tuning_tables.file_formats.engine_moe.names import VARIABLES


def tuned_worker(folder, form, **options):
    expected = moe_checkpoints.write(folder, form)
    tune_experts(OPS[form], N, K, ROUTING, "vllm")
    return start(folder, **options), expected


@pytest.mark.parametrize("form", OPS)
def test_a_block_hits_and_a_miss_runs_vllms_kernel(tmp_path, form, caplog):
    worker, expected = tuned_worker(tmp_path, form)
    x = tokens(9, form)
    hit = run_block(worker, x[:8])
    assert (expert_counts(coverage.report()), engine_calls()) == ([(1, 0)], 0)
    missed = run_block(worker, x)
    assert (expert_counts(coverage.report()), engine_calls()) == ([(1, 1)], 1)
    assert_close(hit, expected(x[:8]), 0.1 if OPS[form].is_fp8 else 0.01)
    fp8_tolerance = 0.08 if form == "block" else 0.05  # vLLM rounds its block scales to powers of 2
    assert_close(hit, missed[:8], fp8_tolerance if OPS[form].is_fp8 else 0.01)
    worker.compile_or_warm_up_model()
    assert "1 of 1 expert layers hit (calls: 1 hit, 1 missed)" in caplog.text
    assert f"1 with N={N} K={K} experts=4 top_k=2 (calls" in caplog.text


def test_experts_that_vllm_quantizes_as_it_loads_hit_the_op_that_the_tuner_lists(tmp_path):
    expected = moe_checkpoints.write(tmp_path, "bf16")
    (layer,) = (each for each in from_model(str(tmp_path), engine="vllm", quantization="fp8").shapes if each.op.is_moe)
    tune_experts(layer.op, N, K, ROUTING, "vllm")
    out = run_block(start(tmp_path, quantization="fp8"), tokens(3))
    assert (expert_counts(coverage.report()), engine_calls()) == ([(1, 0)], 0)
    assert_close(out, expected(tokens(3)), 0.15)


def test_kernels_are_built_as_the_model_loads(tmp_path, monkeypatch):
    moe_checkpoints.write(tmp_path, "fp16")
    tune_experts(Op.MOE_FP16, N, K, ROUTING, "vllm")
    backend, built = get_backend("sm90_moe"), []
    monkeypatch.setattr(backend, "build", lambda *job: built.append(backend.build_key(*job)))
    worker = start(tmp_path)
    at_load = set(built)
    built.clear()
    run_block(worker, tokens(5, "fp16"))
    assert len(built) == 1
    assert built[0] in at_load


def test_a_row_that_lost_leaves_the_layer_to_vllm(tmp_path):
    expected = moe_checkpoints.write(tmp_path, "bf16")
    tune_experts(Op.MOE_BF16, N, K, ROUTING, "vllm", lost=True)
    assert_close(run_block(start(tmp_path), tokens(3)), expected(tokens(3)), 0.01)
    assert (engine_calls(), coverage.report()["reasons"]["its row was slower than vllm's kernel, triton"]) == (1, 1)


@pytest.mark.parametrize("form", ["bf16", "block"])
def test_the_engines_kernel_takes_the_config_of_its_row_and_a_miss_names_its_key(tmp_path, monkeypatch, form):
    expected = moe_checkpoints.write(tmp_path, form)
    tune_engine("vllm", OPS[form])
    running, x = start(tmp_path), tokens(13)
    with launches("vllm") as seen:
        tuned, untuned = run_block(running, x[:9].clone()), run_block(running, x.clone())
        monkeypatch.setenv(VARIABLES["vllm"], str(tmp_path))
        run_block(running, x[:9].clone())
    assert [each == GROUP for each in seen] == [True] * 2 + [False] * 4
    assert (expert_counts(coverage.report()), coverage.report()["engine_config_hits"]) == ([(1, 2)], 1)
    assert_close(tuned, expected(x[:9]), 0.1 if OPS[form].is_fp8 else 0.01)
    assert_close(tuned, untuned[:9], 0.01)
    cures = [miss.cure for miss in dispatch.stats().by_miss if "engine" in dict(miss.weight.dims)]
    assert cures == [f"tuner sweep --weight {N}x{K} --op {OPS[form]} --dims engine=vllm,experts=4,top_k=2 --m 13"]


@pytest.mark.parametrize(
    ("op", "routing"), [*((op, ROUTING) for op in EngineMoeConfig.ops), (Op.MOE_BF16, Routing(2, 2, 4))]
)
def test_the_engines_kernel_passes_the_tuners_check_with_a_given_config(op, routing):
    assert tuners_verdict("vllm", op, routing) == (None, {GROUP})


def test_a_miss_finds_its_workspace_after_a_warm_up_that_only_hit(tmp_path):
    worker, expected = tuned_worker(tmp_path, "bf16")
    run_block(worker, tokens(8))
    workspace.lock_workspace()
    dispatch.configure(disable=True)
    assert_close(run_block(worker, tokens(8)), expected(tokens(8)), 0.01)
    assert (expert_counts(coverage.report()), engine_calls()) == ([(1, 1)], 1)


@pytest.mark.parametrize("form", ["bf16", "block"])
def test_reloaded_experts_are_used(tmp_path, form):
    worker, _ = tuned_worker(tmp_path, form)
    run_block(worker, tokens(5))
    model, expected = worker.get_model(), moe_checkpoints.write(tmp_path, form, seed=1)
    with set_current_vllm_config(worker.vllm_config), torch.compiler.set_stance("force_eager"):
        reload.initialize_layerwise_reload(model)
        model.load_weights(get_model_loader(worker.load_config).get_all_weights(worker.model_config, model))
        reload.finalize_layerwise_reload(model, worker.model_config)
    assert_close(run_block(worker, tokens(5)), expected(tokens(5)), 0.1)
    assert expert_counts(coverage.report()) == [(2, 0)]


def test_the_compiled_model_chooses_at_each_call(tmp_path):
    worker, _ = tuned_worker(tmp_path, "bf16", compilation_config=COMPILED)
    with set_current_vllm_config(worker.vllm_config):
        missed, hit = forward(worker, 9), forward(worker, 7)
    assert (expert_counts(coverage.report()), engine_calls()) == ([(1, 1)], 1)
    assert_close(hit, missed[:7], 0.03)


@pytest.mark.parametrize(
    ("variables", "options", "reason"),
    [
        ({"VLLM_BATCH_INVARIANT": "1"}, {}, "VLLM_BATCH_INVARIANT is set"),
        ({"VLLM_DISABLED_KERNELS": "GemmDispatchFP8LinearKernel"}, {}, "VLLM_DISABLED_KERNELS names"),
        ({}, {"moe_backend": "deep_gemm"}, "it runs TritonOrDeepGemmExperts"),
        ({}, {"enable_lora": True}, "LoRA is enabled"),
        ({}, {"moe_backend": "triton", "linear_backend": "cutlass"}, None),
    ],
)
def test_vllms_switches_are_honoured(tmp_path, monkeypatch, caplog, variables, options, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    worker, _ = tuned_worker(tmp_path, "block", **options)
    worker.compile_or_warm_up_model()
    assert f"1 left to the engine: {reason}" in caplog.messages[-1] or not reason
    assert (coverage.report()["expert_layers"], len(expert_counts(coverage.report()))) == (1, not reason)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda kernel: setattr(kernel.moe_config, "swiglu_limit", 7.0), "its gating is clamped"),
        (lambda kernel: setattr(kernel.fused_experts.quant_config._w2, "bias", torch.zeros(4, K)), "have biases"),
        (lambda kernel: setattr(kernel.fused_experts, "post_gemm2_hook", print), "reads each expert's output"),
        (lambda kernel: setattr(kernel.fused_experts, "defer_finalize", True), "reads each expert's output"),
        (
            lambda kernel: setattr(
                kernel.prepare_finalize, "__class__", type("Peers", (type(kernel.prepare_finalize),), {})
            ),
            "exchanges tokens with other ranks, by Peers",
        ),
    ],
)
def test_a_kernel_that_changes_after_loading_gets_its_calls_back(tmp_path, monkeypatch, change, reason):
    worker, _ = tuned_worker(tmp_path, "bf16")
    change(kernel_of(worker))
    monkeypatch.setattr(kernel_of(worker).impl, "apply", lambda hidden_states, **_: hidden_states)
    run_block(worker, tokens(3))
    assert expert_counts(coverage.report()) == [(0, 1)]
    assert any(reason in each for each in coverage.report()["reasons"])


def test_a_changed_kernel_class_leaves_only_the_experts_unchanged(tmp_path, monkeypatch, caplog):
    own = FusedMoEKernel.apply
    monkeypatch.setattr(FusedMoEKernel, "apply", lambda self, **options: own(self, **options))
    worker, expected = tuned_worker(tmp_path, "bf16")
    assert_close(run_block(worker, tokens(3)), expected(tokens(3)), 0.01)
    warning, untuned = (each for each in caplog.records if each.name == "plugin")
    assert (warning.levelno, untuned.levelno, "does not tune" in untuned.message) == (
        logging.WARNING,
        logging.INFO,
        True,
    )
    assert (engine_calls(), coverage.report()["expert_layers"], bool(WORKER.coverage.served)) == (1, 0, True)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        *((op, {}) for op in EngineMoeConfig.ops),
        (Op.MOE_FP8_TENSOR_FAST, {"a1_scale": torch.tensor(0.004), "a2_scale": torch.tensor(0.002)}),
        (Op.MOE_BF16, {"activation": "gelu", "expert_map": torch.tensor([2, -1, 0, 1, -1, 3], dtype=torch.int32)}),
        (Op.MOE_FP16, {"activation": "gelu_tanh"}),
    ],
)
def test_dispatch_moe_agrees_with_the_tuners_rival(op, options):
    """The fixed scales are so small that they clip. One scale for a whole batch rounds unlike ours."""
    experts = make_experts(op, 4, N, K, **options)
    experts = experts._replace(activation=Activation(experts.activation))
    routed = make_tokens(
        5,
        K,
        len(options.get("expert_map", experts.w13)),
        2,
        dtype=torch.float16 if op is Op.MOE_FP16 else torch.bfloat16,
    )
    engine_kernels.ran.clear()
    tolerance = 0.002 if op is Op.MOE_FP16 else 0.08 if op.is_fp8 else 0.01
    assert_close(call_moe(experts, routed), load_layer(experts, routed.x.dtype, 2, "triton")(*routed), tolerance)
    assert engine_calls() == 1


@pytest.mark.parametrize("top_k", [1, 2])
def test_weights_on_the_input_mean_what_they_do_in_vllm(top_k):
    experts, routed = make_experts(Op.MOE_BF16, 4, N, K), make_tokens(5, K, 4, top_k)
    tune_experts(Op.MOE_BF16, N, K, Routing(4, top_k, 4), "vllm")
    arguments = (routed.x, experts.w13, experts.w2, *routed[1:])
    ours, theirs = (
        partial(each, *arguments, activation=MoEActivation.SILU, apply_router_weight_on_input=True)()
        for each in (dispatch.moe, fused_moe.fused_experts)
    )
    assert_close(ours, theirs, 0.01)
    assert dispatch.stats().hits == (top_k == 1)


def run_rank(folder, rank):
    with pytest.MonkeyPatch.context() as monkeypatch, torch.no_grad():
        stand_in.install(monkeypatch)
        found = []
        for by_expert in (False, True):
            ranks = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
            worker = start(folder, rank, enable_expert_parallel=by_expert, **ranks)
            found.append((run_block(worker, tokens(7)).float().numpy(), expert_counts(coverage.report())))
        return found


def test_two_ranks_hit_with_tensor_and_with_expert_parallelism(tmp_path):
    expected = moe_checkpoints.write(tmp_path, "bf16")
    tune_experts(Op.MOE_BF16, N // 2, K, ROUTING, "vllm")
    tune_experts(Op.MOE_BF16, N, K, Routing(2, 2, 4), "vllm")
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        first, second = pool.starmap_async(run_rank, [(tmp_path, 0), (tmp_path, 1)], chunksize=1).get(300)
    for out, counts in first + second:
        assert_close(torch.from_numpy(out), expected(tokens(7)), 0.015)
        assert counts == [(1, 0)]
