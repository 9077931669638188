"""Fusion in vLLM's Python: its own model and compiler, with our stand-in launches."""

import pytest
import torch

from tests.dispatch.integrations.vllm import vllm_on_cpu
from tests.dispatch.integrations.vllm.workers import COMPILED, check_layers, forward, start

# isort: split
from vllm import envs
from vllm.compilation.passes.inductor_pass import CallableInductorPass
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

import dispatch
from dispatch.backends import Call
from dispatch.integrations import coverage
from dispatch.integrations.vllm import dense_layers, graph_sizes, kernel_classes
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints, engine_kernels
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS, LAYERS, assert_close
from tests.dispatch.integrations.rows import tune
from tuning_tables import Op
from tuning_tables.keys import CHAINED
from tuning_tables.ops import gated_op

FUSED_16_BIT = {"norm": 1, "add+norm": 2 * LAYERS, "silu": LAYERS}
FUSED_FP8 = {
    "norm+quantise": 1,
    "add+norm+quantise": 2 * LAYERS - 1,
    "add+norm": 1,
    "quantise": LAYERS,
    "silu+quantise": LAYERS,
}


def tuned(folder, form):
    expected = checkpoints.write(folder, form)
    tune(checkpoints.weights_of(form), "vllm")
    dispatch.configure(fusion=True)
    return expected


def compiled(folder, **options):
    """It gives what runs the model on some tokens. Attention is skipped, and so its output is set."""
    torch._dynamo.reset()
    worker = start(folder, compilation_config=COMPILED | options)

    def run(m):
        stand_in.launched.clear()
        with set_current_vllm_config(worker.vllm_config):
            return forward(worker, m)

    return run


def gemms():
    return [each for each in stand_in.launched if isinstance(each, Call)]


@pytest.mark.parametrize("form", ["bf16", "row", "tensor", "block"])
def test_each_step_between_two_gemms_is_one_kernel_of_ours(tmp_path, form):
    tuned(tmp_path, form)
    run = compiled(tmp_path)
    missed = run(70)
    assert coverage.report()["fused"] == (FUSED_16_BIT if form == "bf16" else FUSED_FP8)
    assert len(stand_in.launched) == sum(coverage.report()["fused"].values())
    assert "quantize" not in engine_kernels.ran
    assert stand_in.residual_adds() == [(2, False), (3, True)] * LAYERS
    assert stand_in.released_early == [True] * (len(stand_in.launched) - 1) + [
        False
    ]  # the last norm feeds no GEMM here
    hit = run(7)
    assert [(each.dependent, each.constant_weights) for each in gemms()] == [(True, True)] * DENSE_LAYERS
    assert_close(hit, missed[:7], 0.03)

    op, n, k = checkpoints.weights_of(form)[3]
    tune([(gated_op(Op(op)), n, k)], "vllm", dims=(CHAINED,))
    assert_close(run(7), hit, 0.05)
    assert [each.dims for each in gemms() if each.op.is_gated] == [(CHAINED,)] * LAYERS
    assert coverage.report()["fused"]["product+silu" + "+quantise" * (form != "bf16")] == LAYERS
    assert coverage.report()["hits"] == 2 * DENSE_LAYERS
    assert_close(hit, forward(start(tmp_path, linear_backend="cutlass"), 7), 0.1)


@pytest.mark.parametrize("form", ["bf16", "row", "tensor", "block"])
def test_steps_outside_small_graphs_keep_vllms_kernels(tmp_path, monkeypatch, form):
    tuned(tmp_path, form)
    fused = compiled(tmp_path)(40)
    monkeypatch.delenv("DISPATCH_FUSION")
    monkeypatch.setattr(graph_sizes, "_HOST_BOUND_BELOW", 2048)
    monkeypatch.setattr(vllm_on_cpu.StandInPlatform, "support_static_graph_mode", lambda _: True)
    monkeypatch.setattr("vllm.compilation.backends.wrap_with_cudagraph_if_needed", lambda compiled, *_, **__: compiled)
    run = compiled(tmp_path, cudagraph_capture_sizes=[8])
    engine_kernels.ran.clear()
    assert_close(run(40), fused, 0.1)
    theirs = {"bf16": [], "block": ["deep_gemm"]}.get(form, ["cutlass"])
    assert engine_kernels.gemms() == theirs * (DENSE_LAYERS - 1)
    assert len(stand_in.launched) == len(gemms()) == 1  # the head
    assert_close(run(8), fused[:8], 0.03)
    assert len(stand_in.launched) - DENSE_LAYERS == sum((FUSED_16_BIT if form == "bf16" else FUSED_FP8).values())


@pytest.mark.parametrize(("gate", "activation"), [(SiluAndMul, "silu"), (GeluAndMul, "gelu")])
def test_loading_builds_the_gated_kernel_for_the_models_own_activation(tmp_path, monkeypatch, gate, activation):
    monkeypatch.setattr("vllm.model_executor.models.llama.SiluAndMul", gate)
    tuned(tmp_path, "row")
    op, n, k = checkpoints.weights_of("row")[3]
    tune([(gated_op(Op(op)), n, k)], "vllm", dims=(CHAINED,))
    built = stand_in.record_gated_builds(monkeypatch)
    start(tmp_path, compilation_config=COMPILED)
    assert built == {activation}


@pytest.mark.usefixtures("flashinfer")
def test_flashinfers_layers_get_our_quantization_and_the_gated_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{kernel_classes.DEEP_GEMM.__module__}.is_deep_gemm_e8m0_used", lambda: True)
    tuned(tmp_path, "block")
    run = compiled(tmp_path)
    missed = run(7)
    assert (coverage.report()["fused"], engine_kernels.ran) == (FUSED_FP8, ["flashinfer"] * (DENSE_LAYERS - 1))
    made = [each.family_args if isinstance(each, Call) else each for each in stand_in.launched]
    assert not any(each.quantization.power_of_two for each in made if each is not None)
    _, n, k = checkpoints.weights_of("block")[3]
    tune(checkpoints.weights_of("block"), "vllm/flashinfer")
    tune([(Op.GATED_FP8_BLOCK, n, k)], "vllm/flashinfer", dims=(CHAINED,))
    assert_close(run(7), missed, 0.05)
    assert (len(gemms()), coverage.report()["fused"]["product+silu+quantise"]) == (DENSE_LAYERS, LAYERS)


def test_scales_are_powers_of_two_only_where_vllm_has_no_fused_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{kernel_classes.DEEP_GEMM.__module__}.is_deep_gemm_e8m0_used", lambda: True)
    tuned(tmp_path, "block")
    compiled(tmp_path)(7)
    steps = [each for each in stand_in.launched if not isinstance(each, Call) and each.quantization.scales == "group"]
    found = {(each.norm or bool(each.activation), each.quantization.power_of_two) for each in steps}
    assert found == {(True, False), (False, True)}


def test_the_compile_cache_keeps_fused_and_plain_graphs_apart(tmp_path):
    tuned(tmp_path, "block")
    results, keys = [], []
    for fusion in (True, False, True):
        dispatch.configure(fusion=fusion)
        results.append(compiled(tmp_path)(7))
        keys.append(envs.compile_factors()["DISPATCH_ENABLE"])
        assert coverage.report().get("fused") == (FUSED_FP8 if fusion else None)
        assert [each.constant_weights for each in gemms()] == [fusion] * DENSE_LAYERS
    assert keys[0] == keys[2] != keys[1]
    assert torch.equal(results[0], results[2])
    assert_close(results[0], results[1], 0.1)


def test_cutlass_gets_its_own_layout_of_block_scales_and_a_users_pass_still_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", kernel_classes.DEEP_GEMM.__name__)
    tuned(tmp_path, "block")
    tune(checkpoints.weights_of("block"), "vllm/cutlass")
    graphs = []
    own = CallableInductorPass(lambda graph: graphs.append(graph), uuid="mine")
    compiled(tmp_path, inductor_compile_config={"post_grad_custom_post_pass": own})(7)
    assert graphs
    assert coverage.report()["fused"] == FUSED_FP8
    assert {each.scale_strides.a_k for each in gemms() if each.op.is_fp8} == {7}


def test_only_a_weight_that_lies_where_it_was_loaded_is_read_early(tmp_path):
    expected = tuned(tmp_path, "row")
    worker = start(tmp_path)
    check_layers(worker, expected)
    assert [each.constant_weights for each in gemms()] == [True] * DENSE_LAYERS
    stand_in.launched.clear()
    before = [each.data for each in worker.get_model().parameters()]
    for parameter, data in zip(worker.get_model().parameters(), before, strict=True):
        parameter.data = data.clone()
    check_layers(worker, expected)
    assert [(each.constant_weights, each.dependent) for each in gemms()] == [(False, False)] * DENSE_LAYERS


def test_a_changed_quantizer_gets_one_warning_and_stays(tmp_path, monkeypatch, caplog):
    own = QuantFP8.forward_native
    monkeypatch.setattr(QuantFP8, "forward_native", lambda self, *given, novelty=None: own(self, *given))
    tuned(tmp_path, "row")
    worker = start(tmp_path, compilation_config=COMPILED)
    assert caplog.text.count("leaves its norms, activations and quantization unchanged") == 1
    assert type(dense_layers.fp8_kernel(worker.get_model().model.layers[0].mlp.down_proj).quant_fp8) is QuantFP8
    assert "fusion" not in envs.compile_factors()["DISPATCH_ENABLE"]
