"""Layers of experts in SGLang's Python: its own loader, layers and Triton kernel, with our stand-in launch."""

import logging
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from tests.dispatch.integrations import interpreter  # before Triton

# isort: split
from safetensors.torch import load_file
from sglang.kernels.ops.moe import fused_moe_triton_kernels as triton_kernels
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import fp8, unquant
from sglang.srt.model_loader import loader
from sglang.srt.models import qwen3_moe

import dispatch
from dispatch.backends import get_backend
from dispatch.backends.activations import Activation
from dispatch.integrations import coverage
from dispatch.integrations.worker import WORKER
from tests.builders import H100
from tests.dispatch import stand_in
from tests.dispatch.experts import call_moe, make_experts, make_tokens
from tests.dispatch.integrations import engine_kernels, moe_checkpoints
from tests.dispatch.integrations.checkpoints import FP8, assert_close
from tests.dispatch.integrations.engine_kernels import engine_calls
from tests.dispatch.integrations.moe_checkpoints import BLOCK, OPS, ROUTING, K, N, expert_counts, tokens
from tests.dispatch.integrations.rows import tune_experts
from tests.dispatch.integrations.sglang import sglang_on_cpu
from tests.dispatch.integrations.sglang.models import become_ready
from tests.dispatch.integrations.tuned_engine import GROUP, launches, tune_engine, tuners_verdict
from tests.tuner.cpu_racer import CpuTimer
from tuner.measure.racer import Racer
from tuning_tables import Op, Problem
from tuning_tables.configs.engine_moe import EngineMoeConfig
from tuning_tables.families import Routing
from tuning_tables.file_formats.engine_moe.names import VARIABLES

# isort: split
from dispatch.integrations.sglang import experts as plugin  # after the stand-ins
from dispatch.integrations.sglang.experts_kernel import load_layer, original_fused_experts, router_ids


def align(ids, experts, size, sorted_ids, owners, total, *_, **__):
    """SGLang counts -1 as an expert."""
    interpreter.align(ids, range(-1, experts - 1), size, sorted_ids, owners, total)


def gate(activation, first, out, **_):
    interpreter.gate(activation, out, first)


def quantize(x, scale=None, *, use_per_token_if_dynamic=False):
    if scale is not None or use_per_token_if_dynamic:
        return sglang_on_cpu.quantize(x, scale)
    engine_kernels.quantize(x, values := torch.empty_like(x, dtype=FP8), scale := torch.empty(1))
    return values, scale


def add_up(rows, out, factor):
    out.copy_(rows.float().sum(1) * factor)


import_module(fused_moe.moe_align_block_size.__module__).sgl_moe_align_block_size = align
vars(fused_moe).update({f"{name}_and_mul": partial(gate, name) for name in ("silu", "gelu", "gelu_tanh")})
vars(fused_moe).update(_is_cuda=True, moe_sum_reduce=add_up, moe_sum_reduce_torch_compile=add_up)
triton_kernels.scaled_fp8_quant, triton_kernels.per_token_group_quant_fp8 = quantize, sglang_on_cpu.group_quantize
fused_moe_triton_config.get_device_name = lambda *_: "A stand-in"
unquant.UnquantizedFusedMoEMethod.forward = unquant.UnquantizedFusedMoEMethod.forward_cuda
fp8.scaled_fp8_quant = quantize
for op in (torch.ops.sglang.inplace_fused_experts.default, torch.ops.sglang.outplace_fused_experts.default):
    torch.library.register_kernel(op, "cpu", partial(op.redispatch, torch.DispatchKeySet(torch.DispatchKey.CUDA)))
qwen3_moe.get_rope = qwen3_moe.LayerCommunicator = lambda *_, **__: None  # attention does not run here


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    monkeypatch.setattr(
        loader, "get_model_architecture", lambda _: (qwen3_moe.Qwen3MoeForCausalLM, "Qwen3MoeForCausalLM")
    )
    monkeypatch.setattr(fused_moe, "fused_experts_impl", original_fused_experts)
    WORKER.expert_layers.clear()
    engine_kernels.ran.clear()


def tuned_model(folder, form, **options):
    expected = moe_checkpoints.write(folder, form)
    tune_experts(OPS[form], N, K, ROUTING, "sglang")
    return sglang_on_cpu.start(folder, **options), expected


def layer_of(model):
    return model.get_submodule(BLOCK).experts


def routing_of(x):
    return [each[: len(x)] for each in make_tokens(13, K, 4, 2)[1:]]


def run_layer(model, x):
    return layer_of(model)(x, StandardTopKOutput(*routing_of(x), None))


@pytest.mark.parametrize(
    ("op", "options"),
    [
        *((op, {}) for op in EngineMoeConfig.ops),
        (Op.MOE_FP8_TENSOR_FAST, {"a1_scale": torch.tensor(0.004), "a2_scale": torch.tensor(0.002)}),
        (Op.MOE_BF16, {"activation": Activation.GELU, "expert_map": torch.tensor([2, -1, 0, 1, -1, 3]).int()}),
    ],
)
def test_dispatch_moe_agrees_with_the_tuners_rival_before_any_engine_starts(op, options):
    experts, dtype = make_experts(op, 4, N, K, **options), torch.float16 if op is Op.MOE_FP16 else torch.bfloat16
    routed = make_tokens(5, K, len(options.get("expert_map", experts.w13)), 2, dtype=dtype)
    theirs = load_layer(experts, dtype, 2, "triton")(*routed[:2], router_ids(experts, routed[2]))
    assert_close(call_moe(experts, routed), theirs, 0.002 if op is Op.MOE_FP16 else 0.08 if op.is_fp8 else 0.01)
    assert engine_calls() == 1


@pytest.mark.parametrize("form", OPS)
def test_a_layer_hits_in_place_and_a_miss_runs_sglangs_kernel(tmp_path, form, caplog):
    model, expected = tuned_model(tmp_path, form)
    x = tokens(9, form)
    hit = run_layer(model, given := x[:8].clone())
    assert (expert_counts(coverage.report()), engine_calls(), hit.data_ptr()) == ([(1, 0)], 0, given.data_ptr())
    missed = run_layer(model, x.clone())
    assert (expert_counts(coverage.report()), engine_calls()) == ([(1, 1)], 1)
    assert_close(hit, expected.routed(x[:8], routing_of(hit)), 0.1 if OPS[form].is_fp8 else 0.01)
    assert_close(hit, missed[:8], 0.05 if OPS[form].is_fp8 else 0.01)
    become_ready()
    assert "1 of 1 expert layers hit (calls: 1 hit, 1 missed)" in caplog.text


@pytest.mark.parametrize("fuse_sum", [False, True])
def test_only_a_last_kernel_overwrites_the_tokens_that_a_shared_expert_may_be_reading(tmp_path, monkeypatch, fuse_sum):
    """With `fuse_sum` the routing kernel and the second GEMM write the result, so they must get other memory."""
    in_place = []

    def prepare(*job):
        launch = stand_in.prepare_experts(*job)
        return lambda stream, **at: in_place.append(at["d"] == at["a"]) or launch(stream, **at)

    monkeypatch.setattr(get_backend("sm90_moe"), "prepare", prepare)
    expected = moe_checkpoints.write(tmp_path, "bf16")
    tune_experts(Op.MOE_BF16, N, K, ROUTING, "sglang", fuse_sum=fuse_sum)
    model, x = sglang_on_cpu.start(tmp_path), tokens(8, "bf16")
    for _ in range(2):
        run_layer(model, overwritten := x.clone())
        assert_close(overwritten, expected.routed(x, routing_of(x)), 0.01)
    assert (in_place, expert_counts(coverage.report())) == ([not fuse_sum] * 2, [(2, 0)])


@pytest.mark.parametrize(
    ("changes", "hits"),
    [
        ({"inplace": False, "routed_scaling_factor": 2.5}, True),
        ({"activation": "gelu"}, True),
        ({"apply_router_weight_on_input": True}, False),
        ({"inplace": False, "no_combine": True}, False),
        ({"gemm1_clamp_limit": 0.5}, False),
    ],
)
def test_a_layers_options_give_sglangs_result(tmp_path, monkeypatch, changes, hits):
    model, _ = tuned_model(tmp_path, "bf16")
    vars(layer_of(model).moe_runner_config).update(changes)
    with torch.compiler.set_stance("force_eager"):
        served = run_layer(model, x := tokens(5))
        assert expert_counts(coverage.report()) == [(hits, not hits)]
        assert torch.equal(x, tokens(5)) == ("inplace" in changes)
        monkeypatch.setattr(fused_moe, "fused_experts_impl", original_fused_experts)
        assert_close(served, run_layer(model, tokens(5)), 0.01)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"no_combine": True}, "the model reads each expert's output"),
        ({"swiglu_limit": 10}, "its gating is clamped"),
        ({"activation": "relu2"}, "dispatch.moe does not take it: unknown activation 'relu2'"),
    ],
)
def test_the_plan_says_why_a_layer_is_left(tmp_path, changes, reason):
    model, _ = tuned_model(tmp_path, "bf16")
    vars(layer_of(model).moe_runner_config).update(changes)
    assert plugin.plan_layers(model)[0].startswith(reason)


@pytest.mark.parametrize("form", ["bf16", "block"])
def test_the_engines_kernel_takes_the_config_of_its_row_and_a_miss_names_its_key(tmp_path, monkeypatch, form):
    expected = moe_checkpoints.write(tmp_path, form)
    tune_engine("sglang", OPS[form])
    running, x = sglang_on_cpu.start(tmp_path), tokens(13)
    with launches("sglang") as seen:
        tuned, untuned = run_layer(running, x[:9].clone()), run_layer(running, x.clone())
        (tmp_path / "configs").mkdir()
        monkeypatch.setenv(VARIABLES["sglang"], str(tmp_path))
        run_layer(running, x[:9].clone())
    assert [each == GROUP for each in seen] == [True] * 2 + [False] * 4
    assert expert_counts(coverage.report()) == [(1, 2)]
    assert_close(tuned, expected.routed(x[:9], routing_of(tuned)), 0.1 if OPS[form].is_fp8 else 0.01)
    assert_close(tuned, untuned[:9], 0.01)
    cures = [miss.cure for miss in dispatch.stats().by_miss if "engine" in dict(miss.weight.dims)]
    assert cures == [f"tuner sweep --weight {N}x{K} --op {OPS[form]} --dims engine=sglang,experts=4,top_k=2 --m 13"]


@pytest.mark.parametrize(
    ("op", "routing"), [*((op, ROUTING) for op in EngineMoeConfig.ops), (Op.MOE_BF16, Routing(2, 2, 4))]
)
def test_the_engines_kernel_passes_the_tuners_check_with_a_given_config(op, routing):
    assert tuners_verdict("sglang", op, routing) == (None, {GROUP})


def test_a_rank_of_expert_parallelism_uses_the_rows_for_its_share(tmp_path):
    """SGLang's dispatcher has made the ids local, with -1 for the experts of other ranks."""
    model, expected = tuned_model(tmp_path, "bf16")
    tune_experts(Op.MOE_BF16, N, K, Routing(4, 2, 8), "sglang")
    layer_of(model).moe_runner_config.num_experts = 8
    WORKER.coverage.clear(), WORKER.expert_layers.clear()
    coverage.take_over("sglang", {}, plugin.plan_layers(model))
    weights, ids = routing_of(tokens(5))
    ids[::2, 0] = -1
    out = layer_of(model)(tokens(5), StandardTopKOutput(weights, ids, None))
    assert_close(out, expected.routed(tokens(5), (weights, ids)), 0.01)
    assert [(each["global_experts"], each["hits"]) for each in coverage.report()["weights"]] == [(8, 1)]


def test_a_compiled_layer_chooses_at_each_call_and_sees_updated_weights(tmp_path):
    model, _ = tuned_model(tmp_path, "block")
    expected = moe_checkpoints.write(tmp_path, "block", seed=1)
    model.load_weights(load_file(tmp_path / "model.safetensors").items())
    torch._dynamo.reset()
    compiled = torch.compile(layer_of(model), dynamic=True, backend="aot_eager")
    for m, stance in ((9, "default"), (5, "fail_on_recompile")):
        routing = [each.clone() for each in routing_of(tokens(m))]
        with torch.compiler.set_stance(stance):
            out = compiled(tokens(m), StandardTopKOutput(*routing, None))
        assert_close(out, expected.routed(tokens(m), routing), 0.1)
    assert (expert_counts(coverage.report()), engine_calls()) == ([(1, 1)], 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"enable_deterministic_inference": True, "attention_backend": "triton"}, "deterministic inference is on"),
        ({"enable_fused_moe_sum_all_reduce": True}, "--enable-fused-moe-sum-all-reduce is set"),
    ],
)
def test_sglangs_switches_are_honoured(tmp_path, caplog, options, reason):
    tuned_model(tmp_path, "bf16", **options)
    coverage.log_report(logging.getLogger("sglang.gemm_dispatch"))
    assert f"1 left to the engine: {reason}" in caplog.messages[-1]
    assert fused_moe.fused_experts_impl is original_fused_experts


def test_other_backends_are_left_alone(tmp_path, monkeypatch):
    """SGLang would take these options back on the CPU."""
    model, _ = tuned_model(tmp_path, "bf16")
    monkeypatch.setattr(plugin, "get_exec", lambda: SimpleNamespace(comm=SimpleNamespace(enable_symm_mem=True)))
    assert plugin.plan_layers(model) == ["--enable-symm-mem is set"]
    monkeypatch.setattr(plugin, "get_moe_a2a_backend", lambda: utils.MoeA2ABackend.DEEPEP)
    assert plugin.plan_layers(model) == ["--moe-a2a-backend is deepep"]
    monkeypatch.setattr(plugin, "get_moe_runner_backend", lambda: utils.MoeRunnerBackend.DEEP_GEMM)
    assert plugin.plan_layers(model) == ["--moe-runner-backend is deep_gemm"]


@pytest.mark.parametrize("op", [Op.MOE_BF16, Op.MOE_FP8_BLOCK])
def test_the_tuners_rival_passes_its_check_with_expert_parallelism(op):
    racer = Racer(0, H100, CpuTimer())
    assert "sglang/triton" in racer.rivals(racer.case(Problem(op, 3, N, K, Routing(2, 2, 4).dims)))
