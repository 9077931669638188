"""Fusion in SGLang's Python: its own model, with our stand-in launches."""

from functools import partial

import pytest
import torch

from tests.dispatch.integrations.sglang.models import check_layers, tuned_model

# isort: split
from sglang.srt.layers.activation import GeluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.models import llama
from torch.nn import functional

import dispatch
from dispatch.backends import Call
from dispatch.integrations import coverage
from dispatch.integrations.worker import WORKER
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints, engine_kernels
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS, HIDDEN, assert_close
from tests.dispatch.integrations.rows import tune
from tuning_tables import Op
from tuning_tables.keys import CHAINED
from tuning_tables.ops import gated_op


def fused_model(folder, form):
    dispatch.configure(fusion=True)
    return tuned_model(folder, form)


def ran(module, *arguments, **options):
    """Its result, and the fused calls that it made."""
    WORKER.coverage.fused.clear()
    stand_in.launched.clear()
    return module(*arguments, **options), dict(WORKER.coverage.fused)


def exact_mlp(expected, x, activation=functional.silu):
    (first, _), (second, _) = (expected[f"model.layers.0.mlp.{name}_proj"] for name in ("gate_up", "down"))
    gate, up = (x.float() @ first.T).chunk(2, 1)
    return (activation(gate) * up) @ second.T


def tokens(m=7):
    return torch.randn(m, HIDDEN).bfloat16()


@pytest.mark.parametrize("form", ["bf16", "row", "block"])
def test_an_mlp_is_two_gemms_and_then_one_less_kernel_with_a_gated_row(tmp_path, form):
    model, expected = fused_model(tmp_path, form)
    mlp, fp8 = model.model.layers[0].mlp, form != "bf16"
    before, rounded = {"quantise": 1} if fp8 else {}, "+quantise" * fp8
    for x in (tokens(70), tokens(7)):
        out, calls = ran(mlp, x)
        assert calls == before | {f"silu{rounded}": 1}
        assert_close(out, exact_mlp(expected, x), 0.08)
    op, n, k = checkpoints.weights_of(form)[3]
    tune([(gated_op(Op(op)), n, k)], "sglang", dims=(CHAINED,))
    gated, calls = ran(mlp, x, forward_batch=None)
    assert calls == before | {f"product+silu{rounded}": 1}
    assert [each.constant_weights for each in stand_in.launched if isinstance(each, Call)] == [True, True]
    assert_close(gated, out, 0.05)
    assert "quantize" not in engine_kernels.ran


@pytest.mark.parametrize(("form", "ours"), [("row", True), ("block", True), ("tensor", False)])
def test_our_kernel_quantizes_each_input_that_has_no_fixed_scale(tmp_path, form, ours):
    model, expected = fused_model(tmp_path, form)
    for m in (5, 70):
        check_layers(model, expected, m)
    assert coverage.report().get("fused") == ({"quantise": 2 * (DENSE_LAYERS - 1)} if ours else None)
    assert len(engine_kernels.gemms()) == DENSE_LAYERS - 1
    assert ran(model.model.layers[0].mlp.act_fn, tokens())[1] == {"silu": 1}


def test_a_norm_gives_what_sglangs_gives_and_leaves_it_the_other_forms(tmp_path):
    norm = fused_model(tmp_path, "bf16")[0].model.layers[0].input_layernorm
    norm.weight.normal_()
    x, residual = tokens(), tokens()
    out, calls = ran(norm, x)
    assert calls == {"norm": 1}
    assert_close(out, norm.forward_native(x), 0.01)
    both, calls = ran(norm, x, residual)
    assert calls == {"add+norm": 1}
    assert_close(torch.stack(both), torch.stack(norm.forward_native(x, residual)), 0.01)
    assert ran(norm, x, residual, post_residual_addition=x)[1] == ran(norm, x[:0])[1] == {}
    batch, calls = ran(norm, x[None])
    assert (torch.equal(batch, out[None]), calls) == (True, {"norm": 1})


def test_a_norm_with_other_arithmetic_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(llama, "RMSNorm", partial(RMSNorm, cast_x_before_out_mul=True))
    assert ran(fused_model(tmp_path, "bf16")[0].model.norm, tokens())[1] == {}


def test_gelu(tmp_path, monkeypatch):
    monkeypatch.setattr(llama, "SiluAndMul", GeluAndMul)
    (model, expected), x = fused_model(tmp_path, "row"), tokens()
    out, calls = ran(model.model.layers[0].mlp, x)
    assert calls == {"quantise": 1, "gelu_tanh+quantise": 1}
    assert_close(out, exact_mlp(expected, x, partial(functional.gelu, approximate="tanh")), 0.08)


@pytest.mark.parametrize(("gate", "activation"), [(llama.SiluAndMul, "silu"), (GeluAndMul, "gelu_tanh")])
def test_loading_builds_the_gated_kernel_for_the_models_own_activation(tmp_path, monkeypatch, gate, activation):
    monkeypatch.setattr(llama, "SiluAndMul", gate)
    op, n, k = checkpoints.weights_of("row")[3]
    tune([(gated_op(Op(op)), n, k)], "sglang", dims=(CHAINED,))
    built = stand_in.record_gated_builds(monkeypatch)
    fused_model(tmp_path, "row")
    assert built == {activation}


def _down(mlp, x, between=lambda both: both):
    return mlp.down_proj(mlp.act_fn(between(mlp.gate_up_proj(x)[0])))[0]


@pytest.mark.parametrize(
    "forward",
    [
        lambda mlp, x: _down(mlp, x).mul_(2),
        lambda mlp, x: _down(mlp, x.mul_(2)),
        lambda mlp, x: _down(mlp, x, lambda both: both.clamp(max=1)),
        lambda mlp, x: _down(mlp, x) if len(x) > 4 else x,
    ],
)
def test_a_module_that_does_anything_more_keeps_its_own_code(tmp_path, monkeypatch, forward):
    monkeypatch.setattr(llama.LlamaMLP, "forward", forward)
    mlp = fused_model(tmp_path, "row")[0].model.layers[0].mlp
    assert ran(mlp, tokens())[1] == {"quantise": 2, "silu": 1}


def test_a_hook_on_a_part_still_runs(tmp_path):
    mlp = fused_model(tmp_path, "bf16")[0].model.layers[0].mlp
    mlp.act_fn.register_forward_hook(lambda _, __, out: 0 * out)
    assert not mlp(tokens()).any()


@pytest.mark.parametrize("form", ["bf16", "block"])
def test_it_compiles_whole(tmp_path, form):
    layer, x = fused_model(tmp_path, form)[0].model.layers[0], tokens()

    def half_layer(x):
        return layer.mlp(layer.post_attention_layernorm(x, x)[0])

    torch._dynamo.reset()
    eager, calls = ran(half_layer, x)
    compiled, same_calls = ran(torch.compile(half_layer, fullgraph=True, dynamic=True, backend="aot_eager"), x)
    assert (torch.equal(compiled, eager), same_calls) == (True, calls)


def test_a_changed_norm_gets_one_warning_and_stays(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(RMSNorm, "forward_cuda", lambda self, novelty: None)
    model, expected = fused_model(tmp_path, "row")
    check_layers(model, expected)
    assert caplog.text.count("leaves its norms, activations and quantization unchanged") == 1
    assert (coverage.report()["hits"], "fused" in coverage.report()) == (DENSE_LAYERS, False)
