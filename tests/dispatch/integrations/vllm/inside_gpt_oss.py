"""gpt-oss's MXFP4 experts in vLLM: the layout of its weights, racing its kernel, and taking its layers."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from tests.dispatch.integrations.vllm.moe_workers import kernel_of, run_block, start

# isort: split
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as oai
from vllm.model_executor.layers.quantization.utils import mxfp4_utils
from vllm.model_executor.models import ModelRegistry, gpt_oss

import dispatch
from dispatch.backends import best_guess
from dispatch.integrations import coverage
from dispatch.integrations.vllm import experts_mxfp4
from dispatch.integrations.vllm.experts_kernel import load_layer
from dispatch.ops.moe.fallback import ExpertWeights
from tests.builders import H100
from tests.dispatch.integrations.checkpoints import assert_close
from tests.dispatch.integrations.gpt_oss_checkpoints import OP, ROUTING, K, N, tokens, top_k, write
from tests.dispatch.integrations.moe_checkpoints import BLOCK, expert_counts
from tests.dispatch.integrations.rows import tune_experts
from tests.tuner.cpu_racer import CpuTimer, moe_by_loop
from tuner.engines.swizzled_weights import swizzled_weights
from tuner.engines.weights import fill_randomly, scale_output_projections
from tuner.measure.racer import Racer
from tuner.measure.rivals import installed
from tuning_tables import Problem
from tuning_tables.families import Routing
from tuning_tables.rivals import Rival, stock_rivals

ModelRegistry.register_model("GptOssForCausalLM", gpt_oss.GptOssForCausalLM)


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """Makes triton_kernels choose Hopper's layouts. Its kernels, which hold PTX, and vLLM's top-k get plain forms."""
    calls = []

    def unswizzled(weight, precision):
        values, scales = (each.storage for each in (weight, precision.weight_scale))
        elements, exponents = (each.layout.unswizzle_data(each.data).mT for each in (values, scales))
        return dispatch.mx.pack_experts(elements, exponents[:, : elements.shape[1], : elements.shape[2] // 16])

    def forward(*, hidden_states, w1, w2, gating_output, topk, expert_map, quant_config, **_):
        calls.append("triton")
        (w1, scale1), (w2, scale2) = (
            unswizzled(w1, quant_config.w1_precision),
            unswizzled(w2, quant_config.w2_precision),
        )
        biases = {"w13_bias": quant_config.w1_bias, "w2_bias": quant_config.w2_bias}
        experts = ExpertWeights(OP, w1, w2, scale1, scale2, expert_map=expert_map, **biases)
        return moe_by_loop(hidden_states, experts, *top_k(gating_output, topk)).to(hidden_states.dtype)

    def topk_softmax(topk_weights, topk_ids, token_expert_indices, gating_output, renormalize=False, bias=None):
        calls.append("top-k")
        weights, ids = gating_output.float().softmax(1).topk(topk_ids.shape[1])
        topk_weights.copy_(weights / weights.sum(1, keepdim=True) if renormalize else weights), topk_ids.copy_(ids)

    layouts = import_module("triton_kernels.tensor_details.layout")
    monkeypatch.setattr(layouts, "cuda_capability_geq", lambda major, minor=0: major <= 9)
    monkeypatch.setattr(layouts, "is_hip_cdna4", lambda: False)
    monkeypatch.setattr(oai, "triton_kernel_moe_forward", forward)
    monkeypatch.setattr(_custom_ops, "topk_softmax", topk_softmax)
    experts_mxfp4._has_our_layout.cache_clear()
    return calls


@pytest.mark.parametrize(("rows", "k"), [(64, 64), (320, 448), (5760, 2880)])
def test_pack_experts_gives_the_bytes_of_vllms_converter(rows, k):
    elements, scales = (torch.randint(256, (2, rows, k // each), dtype=torch.uint8) for each in (2, 32))
    values, _, exponents = mxfp4_utils._swizzle_mxfp4(elements, scales)
    for theirs, ours in zip((values, exponents), dispatch.mx.pack_experts(elements, scales), strict=True):
        assert theirs.storage.data.mT.is_contiguous() and torch.equal(theirs.storage.data.mT, ours)


def test_a_row_that_beat_the_kernel_hits_on_vllms_own_weights_and_a_miss_runs_that_kernel(tmp_path, ran):
    (_, expected), x = write(tmp_path), tokens(9)
    tune_experts(OP, N, K, ROUTING, "vllm/triton")
    worker = start(tmp_path)
    hit = run_block(worker, x[:8])
    assert (expert_counts(coverage.report()), ran) == ([(1, 0)], ["top-k"])
    missed = run_block(worker, x)
    assert (expert_counts(coverage.report()), ran) == ([(1, 1)], ["top-k", "triton"])
    assert_close(hit, expected(x[:8]), 0.006)
    assert_close(missed, expected(x), 0.006)
    kernel_of(worker).fused_experts.quant_config.w2_precision.weight_scale.storage.data.sub_(1)
    assert_close(run_block(worker, x[:8]), run_block(worker, x)[:8], 0.006)
    assert expert_counts(coverage.report()) == [(2, 2)]


def test_a_row_that_lost_leaves_the_layer_to_vllm(tmp_path, ran):
    write(tmp_path)
    tune_experts(OP, N, K, ROUTING, "vllm/triton", lost=True)
    run_block(start(tmp_path), tokens(3))
    assert (expert_counts(coverage.report()), ran) == ([(0, 1)], ["triton"])


@pytest.mark.parametrize("change", [{"apply_router_weight_on_input": True}, {"routing_replay_out": torch.empty(3, 2)}])
def test_vllm_keeps_a_call_that_asks_for_more(tmp_path, ran, change):
    write(tmp_path)
    tune_experts(OP, N, K, ROUTING, "vllm/triton")
    worker = start(tmp_path)
    experts, original = kernel_of(worker).fused_experts, kernel_of(worker).fused_experts.apply
    if "routing_replay_out" in change and not hasattr(experts, "supports_routing_replay_capture"):
        pytest.skip("this release does not record a monolithic kernel's routing")
    experts.apply = lambda **given: original(**given | change)
    run_block(worker, tokens(3))
    assert (expert_counts(coverage.report()), ran) == ([(0, 1)], ["triton"])


def test_another_swizzle_of_the_same_shape_leaves_the_layer_to_vllm(tmp_path, ran, monkeypatch):
    (_, expected), x = write(tmp_path), tokens(3)
    tune_experts(OP, N, K, ROUTING, "vllm/triton")
    layouts = import_module("triton_kernels.tensor_details.layout")
    older = (layouts.HopperMXValueLayout, {"mx_axis": 1, "mma_version": 2})
    monkeypatch.setattr(layouts, "make_default_matmul_mxfp4_w_layout", lambda mx_axis: older)
    assert_close(run_block(start(tmp_path), x), expected(x), 0.006)
    assert (ran, "swizzles its weights in another way" in str(coverage.report())) == (["triton"], True)


def test_the_tuner_builds_the_kernel_that_the_loader_does(tmp_path):
    experts, _ = write(tmp_path)
    served, raced = kernel_of(start(tmp_path)), load_layer(experts, torch.bfloat16, 2, "triton").kernel
    for part in ("fused_experts", "prepare_finalize"):
        assert type(getattr(raced, part)) is type(getattr(served, part))
    assert stock_rivals("vllm", Problem(OP, 1, N, K, ROUTING.dims).weight) == (Rival("vllm/triton"),)


@pytest.mark.parametrize("routing", [ROUTING, Routing(2, 2, 4)])
def test_the_kernel_races_only_if_it_passes_the_check(monkeypatch, routing):
    def rivals():
        racer = Racer(0, H100, CpuTimer())
        return list(racer.rivals(racer.case(Problem(OP, 3, N, K, routing.dims))))

    monkeypatch.setattr(installed, "installed_engines", lambda: {"vllm": ""})
    assert rivals() == ["vllm/triton"]
    right = oai.triton_kernel_moe_forward
    monkeypatch.setattr(oai, "triton_kernel_moe_forward", lambda **given: right(**given | {"topk": 1}))
    assert rivals() == []


@pytest.mark.parametrize(("engines", "kernels"), [({"vllm": ""}, ["top-k", "ours"]), ({}, ["ours"])])
def test_a_race_against_the_kernel_times_the_top_k_that_a_hit_needs(monkeypatch, ran, engines, kernels):
    monkeypatch.setattr(installed, "installed_engines", lambda: engines)
    ours = SimpleNamespace(prepare=lambda *_: lambda *_, **__: ran.append("ours"))
    monkeypatch.setattr("tuner.measure.racer.get_backend", lambda _: ours)
    racer, problem = Racer(0, H100, CpuTimer()), Problem(OP, 3, N, K, ROUTING.dims)
    case = racer._prepared(problem).case
    timed = racer.gemm(case, best_guess(problem, H100))
    ran.clear()
    timed(case.first_step)
    assert ran == kernels


def test_the_bench_seeds_the_swizzled_weights_around_zero(tmp_path):
    write(tmp_path)
    fill_randomly(model := start(tmp_path, load_format="dummy").get_model())

    def values():
        for each in swizzled_weights(model.get_submodule(BLOCK).experts.routed_experts):
            elements, scales = dispatch.mx.unpack_experts(each.elements.mT, each.exponents.mT)
            yield dispatch.mx.dequantize(elements.flatten(0, 1), scales.flatten(0, 1)).float()

    w13, w2 = values()
    assert (w13.std(), w13.mean()) == (pytest.approx(0.02, rel=0.2), pytest.approx(0, abs=2e-4))
    scale_output_projections(model, 1.5)
    assert all(map(torch.equal, values(), (w13, 2 * w2)))
