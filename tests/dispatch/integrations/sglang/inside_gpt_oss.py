"""gpt-oss's MXFP4 experts in SGLang: in Marlin, and in OpenAI's Triton kernels where those are installed."""

from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from tests.dispatch.integrations.sglang import sglang_on_cpu
from tests.dispatch.integrations.sglang.marlin_experts_on_cpu import MODULE

# isort: split
from sglang.srt.layers.moe import topk, utils
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, mxfp4
from sglang.srt.model_loader import get_model, loader
from sglang.srt.models import gpt_oss

from dispatch.backends.engine_moe.engine import replaced
from dispatch.formats.mx.experts import layout_of
from dispatch.integrations import coverage
from dispatch.integrations.sglang import experts as plugin
from dispatch.integrations.sglang.experts_marlin_kernel import original_marlin_moe
from dispatch.integrations.swizzled_experts import stored_bytes, stored_elements
from dispatch.integrations.worker import WORKER
from dispatch.ops.moe.fallback import ExpertWeights
from tests.builders import H100
from tests.dispatch.integrations import engine_kernels
from tests.dispatch.integrations.checkpoints import assert_close
from tests.dispatch.integrations.gpt_oss_checkpoints import OP, ROUTING, K, N, tokens, top_k, write
from tests.dispatch.integrations.moe_checkpoints import BLOCK, expert_counts
from tests.dispatch.integrations.rows import tune_experts
from tests.dispatch.integrations.swept_keys import planned_keys
from tests.tuner.cpu_racer import CpuTimer, moe_by_loop
from tuner.engines.swizzled_weights import swizzled_weights
from tuner.engines.weights import fill_randomly, scale_output_projections
from tuner.measure.racer import Racer
from tuning_tables import Op, Problem
from tuning_tables.rivals import SGLANG_MARLIN

needs_triton_kernels = pytest.mark.skipif(not find_spec("triton_kernels"), reason="triton_kernels is not installed")
BACKENDS = ["marlin", pytest.param("triton_kernel", marks=needs_triton_kernels)]
QUANTIZATION_METHODS["mxfp4"] = mxfp4.Mxfp4Config  # which SGLang lists only on a GPU
gpt_oss.get_rope = gpt_oss.LayerCommunicator = lambda *_, **__: None  # attention does not run here


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    def fused_topk(hidden_states, gating_output, topk, renormalize, **_):
        engine_kernels.ran.append("top-k")
        weights, ids = top_k(gating_output, topk)
        return weights, ids.int()

    model = gpt_oss.GptOssForCausalLM
    monkeypatch.setattr(loader, "get_model_architecture", lambda _: (model, model.__name__))
    monkeypatch.setattr(MODULE, "fused_marlin_moe", original_marlin_moe)
    monkeypatch.setattr(WORKER, "compiled_fallbacks", set())
    monkeypatch.setattr(topk, "fused_topk", fused_topk)
    monkeypatch.setattr(topk.TopK, "forward", topk.TopK.forward_cuda)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self)
    monkeypatch.setattr(gpt_oss, "_is_cpu", True, raising=False)
    if hasattr(mxfp4, "get_platform"):
        monkeypatch.setattr(type(mxfp4.get_platform()), "is_sm90", True, raising=False)
    else:
        monkeypatch.setattr(mxfp4, "is_sm90_supported", lambda: True)
    if find_spec("triton_kernels"):
        replace_triton_kernels(monkeypatch)
    WORKER.expert_layers.clear()


def replace_triton_kernels(monkeypatch):
    """Makes triton_kernels choose Hopper's layouts. Its kernels, which hold PTX, get plain forms."""

    def routing(logits, count, **_):
        engine_kernels.ran.append("sort")
        return None, *top_k(logits, count), None, count

    def experts(*, hidden_states, w1, w1_pcg, b1, w2, w2_pcg, b2, gather_indx, scatter_indx, n_expts_act, **given):
        engine_kernels.ran.append("triton")
        assert (given["gemm1_alpha"], given["gemm1_clamp_limit"]) == (1.702, 7)
        tensors = (*map(stored_elements, (w1, w2)), *(stored_bytes(each.b_mx_scale) for each in (w1_pcg, w2_pcg)))
        out = moe_by_loop(
            hidden_states, ExpertWeights(OP, *tensors, w13_bias=b1, w2_bias=b2), gather_indx, scatter_indx
        )
        return (out / n_expts_act).repeat_interleave(n_expts_act, 0).to(hidden_states.dtype)

    layouts = import_module("triton_kernels.tensor_details.layout")
    monkeypatch.setattr(layouts, "cuda_capability_geq", lambda major, minor=0: major <= 9)
    monkeypatch.setattr(layouts, "is_hip_cdna4", lambda: False)
    monkeypatch.setattr(topk, "routing", routing)
    kernels = import_module("sglang.srt.layers.moe.fused_moe_triton.triton_kernels_moe")
    monkeypatch.setattr(kernels, "triton_kernel_fused_experts_with_bias", experts)


def start(folder, backend, **options):
    """A scheduler would set the backend's flag from the server's arguments."""

    def load(**given):
        utils.get_flags().moe.runner_backend = utils.MoeRunnerBackend(backend)
        return get_model(**given)

    with replaced(sglang_on_cpu, get_model=load):
        return sglang_on_cpu.start(folder, attention_backend="triton", **options)


def test_a_row_that_beat_marlin_hits_on_the_weights_as_sglang_pads_and_repacks_them(tmp_path):
    (_, expected), key = write(tmp_path), tune_experts(Op.MOE_MXFP4_MARLIN, 256, 512, ROUTING, SGLANG_MARLIN)
    block = start(tmp_path, "marlin").get_submodule(BLOCK)
    block.experts.moe_runner_config.routed_scaling_factor = 2.5  # which Marlin ignores in MXFP4
    for m, counts, calls in ((8, (1, 0), 1), (3, (2, 0), 1), (9, (2, 1), 2)):  # the first call makes Marlin compile
        assert_close(block(tokens(m)), expected(tokens(m)), 0.01)
        assert (expert_counts(coverage.report()), engine_kernels.ran.count("marlin")) == ([counts], calls)
    assert key in planned_keys(tmp_path, engine="sglang")


@needs_triton_kernels
def test_only_a_miss_sorts_the_tokens_for_openais_kernels(tmp_path):
    (_, expected), _ = write(tmp_path), tune_experts(OP, N, K, ROUTING, "sglang/triton")
    block = start(tmp_path, "triton_kernel").get_submodule(BLOCK)
    for m, counts, ran in ((8, (1, 0), ["top-k"]), (9, (1, 1), ["top-k", "sort", "triton"])):
        assert_close(block(tokens(m)), expected(tokens(m)), 0.006)
        assert (expert_counts(coverage.report()), engine_kernels.ran) == ([counts], ran)


@needs_triton_kernels
def test_openais_kernels_race_only_if_they_pass_the_check(monkeypatch, caplog):
    def rivals():
        racer = Racer(0, H100, CpuTimer())
        return list(racer.rivals(racer.case(Problem(OP, 3, N, K, ROUTING.dims))))

    assert rivals() == ["sglang/triton"], caplog.text
    right = topk.routing
    monkeypatch.setattr(topk, "routing", lambda logits, *rest, **options: right(logits.roll(1, 1), *rest, **options))
    assert rivals() == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_another_clamp_leaves_the_layer_to_sglang(tmp_path, backend):
    write(tmp_path)
    (model := start(tmp_path, backend)).get_submodule(BLOCK).experts.moe_runner_config.gemm1_clamp_limit = 10.0
    assert plugin.plan_layers(model) == ["it is MXFP4, with another activation than gpt-oss's"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_bench_seeds_the_experts_around_zero(tmp_path, backend):
    write(tmp_path)
    fill_randomly(model := start(tmp_path, backend, load_format="dummy"))

    def values():
        for each in swizzled_weights(model.get_submodule(BLOCK).experts):
            if backend == "marlin":
                yield layout_of(Op.MOE_MXFP4_MARLIN).dequantize_packed(each.elements.view(torch.int32), each.exponents)
            else:
                yield layout_of(OP).dequantize_packed(each.elements.mT, each.exponents.mT)

    w13, w2 = values()
    assert (w13.std(), w13.mean()) == (pytest.approx(0.02, rel=0.2), pytest.approx(0, abs=2e-4))
    scale_output_projections(model, 1.5)
    assert all(map(torch.equal, values(), (w13, 2 * w2)))
