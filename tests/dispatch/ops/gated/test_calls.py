"""`gated_linear` and the fused MLPs of `patch`: on a GPU, and on the CPU standing in for one."""

import copy
import io

import accelerate
import pytest
import safetensors.torch
import torch
import transformers
from torch.nn import functional

import dispatch
from dispatch.backends.quantization import Quantization, ScaleMode
from dispatch.formats.fp8.quantize import dequantize_weight, quantize_reference, quantize_weight
from dispatch.ops.dense.half import run_linear
from dispatch.ops.elementwise import StepOperands, elementwise
from tests.builders import row, sm90, table
from tests.dispatch import stand_in, tensors
from tests.dispatch.backends.gemms import relative_error
from tests.dispatch.models import TOKENS, build
from tests.dispatch.tensors import counts, dequantized, normal
from tuning_tables import InputError, merge_table
from tuning_tables.files import user_tables_dir
from tuning_tables.keys import CHAINED
from tuning_tables.weight_formats import Scaling

pytestmark = pytest.mark.usefixtures("gpu_or_stand_in")


def operands(op, m):
    """The arguments of a call, and its result in float64."""
    x, weight, bias, more = normal(m, 256), normal(512, 256) / 16, normal(512), {}
    exact_x, exact_weight = x.double(), weight.double()
    if "fp8" in op:
        blocks = "block" in op
        (x, x_scale), (weight, scale) = (
            quantize_reference(x, groups=blocks),
            quantize_weight(weight, Scaling.BLOCK if blocks else Scaling.ROW),
        )
        exact_x, exact_weight = dequantized(x, x_scale), dequantize_weight(weight, scale, blocks).double()
        more = {"x_scale": x_scale, "weight_scale": scale, "use_fast_accum": "fast" in op}
    gate, up = functional.linear(exact_x, exact_weight, bias.double()).chunk(2, 1)
    return (x, weight, bias), more, functional.silu(gate) * up


@pytest.mark.parametrize(
    ("op", "quantize"),
    [("bf16", None), ("bf16", "block"), ("fp8_row", None), ("fp8_row_fast", "row"), ("fp8_block", "block")],
)
def test_a_hit_is_no_less_exact_than_the_pair_that_a_miss_runs(tuned, op, quantize):
    given, more, exact = operands(op, 70)

    def error():
        out = dispatch.gated_linear(*given, quantize=quantize, **more)
        return relative_error(dequantized(*out) if quantize else out, exact)

    tuned(op)
    unfused = error()
    assert counts() == (1, 1)
    assert [(miss.op, miss.curable) for miss in dispatch.stats().by_miss] == [(f"gated_{op}", True)]
    tuned(f"gated_{op}")
    assert error() <= 1.02 * unfused < (0.03 if quantize else 0.005)
    assert counts() == (2, 1)


def test_any_leading_shape_other_types_gradients_and_the_compiler(tuned):
    tuned("gated_bf16")
    x, weight = normal(2, 3, 256), normal(512, 256) / 16

    def expected(x, weight):
        gate, up = functional.linear(x, weight).chunk(2, -1)
        return functional.gelu(gate) * up

    def call(x, weight):
        return dispatch.gated_linear(x, weight, activation="gelu")

    out = call(x, weight)
    assert relative_error(out, expected(x.double(), weight.double())) < 0.003
    assert torch.equal(torch.compile(call, backend="aot_eager", fullgraph=True)(x, weight), out)
    assert counts() == (2, 0)
    assert call(x[:0], weight).shape == (0, 3, 256)
    torch.testing.assert_close(call(x.float(), weight.float()), expected(x.float(), weight.float()))
    weight.requires_grad_()
    for each in (call, torch.compile(call, backend="aot_eager", fullgraph=True)):
        (ours,), (theirs,) = (torch.autograd.grad(run(x, weight).sum(), weight) for run in (each, expected))
        assert relative_error(ours, theirs.double()) < 0.01


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (511, {}, "even N"),
        (512, {"activation": "relu"}, "unknown activation"),
        (512, {"quantize": "tensor"}, "quantize must be"),
        (384, {"quantize": "block"}, "multiple of 256"),
        (512, {"x_scale": torch.ones(1)}, "go together"),
        (512, {"out_dtype": torch.float16}, "out_dtype"),
    ],
)
def test_bad_input_gets_a_clear_error(rows, options, message):
    with pytest.raises(InputError, match=message):
        dispatch.gated_linear(normal(4, 256), normal(rows, 256), **options)


def test_integers_and_a_scale_that_is_no_tensor_are_refused():
    (x, weight, _), scales, _ = operands("fp8_row", 4)
    with pytest.raises(InputError, match="floating point"):
        dispatch.gated_linear(x.long(), weight.long())
    with pytest.raises(InputError, match="floating point"):
        dispatch.gated_linear(x, weight, **scales, out_dtype=torch.int32)
    with pytest.raises(InputError, match="weight_scale must be a tensor"):
        dispatch.gated_linear(x, weight, **scales | {"weight_scale": 0.5})


def test_a_small_kernel_leaves_odd_layouts_to_torch():
    wide, weight = normal(5, 600), normal(256)
    for x in (wide[:, :256], wide[:, 1:257], wide[:, :512:2], wide[:1, :256].expand(5, 256)):
        values, scales, total = elementwise(StepOperands(x, x, weight), Quantization(ScaleMode.GROUP), epsilon=1e-6)
        exact = functional.rms_norm(x.double(), [256], weight.double(), 1e-6)
        assert relative_error(dequantized(values, scales), exact) < 0.03
        assert torch.equal(total, 2 * x)


def test_only_a_call_with_constant_weights_gets_a_chained_row(monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    stand_in.install(monkeypatch)
    rows = row(1, 64, op="bf16"), row(1, 8, op="bf16", config=sm90(op="bf16", num_pipeline_stages=9), dims=(CHAINED,))
    merge_table(table(*rows), user_tables_dir())
    for m, constant in ((8, False), (8, True), (9, True)):
        assert run_linear(normal(m, 256), normal(512, 256), dependent=True, constant=constant) is not None
    assert [(each.dims, each.constant_weights) for each in stand_in.launched] == [
        ((), False),
        ((CHAINED,), True),
        ((), True),
    ]
    assert dispatch.lookup(8, 512, 256, "bf16", chained=True).row == rows[1]


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(tensors.DEVICE)).logits


def gated_hits():
    return sum(use.calls for use in dispatch.stats().by_row if use.row.op.is_gated)


@pytest.mark.parametrize(
    ("kind", "form", "op"),
    [
        ("llama", None, "bf16"),
        ("gemma", None, "bf16"),
        ("llama", "fp8", "fp8_row"),
        ("llama", "fp8_block", "fp8_block"),
    ],
)
def test_patch_fuses_a_gated_mlp_and_the_model_still_saves(tuned, tmp_path, kind, form, op):
    tuned(f"gated_{op}", 256, 64)
    model = build(kind, num_key_value_heads=2, mlp_bias=True).to(tensors.DEVICE)
    assert not dispatch.patch(model, form).fused
    keys, expected = list(model.state_dict()), logits(model).double()
    assert dispatch.patch(model, fuse=True).fused == ("model.layers.0.mlp",)
    assert relative_error(logits(model), expected) < 0.03
    assert (gated_hits(), list(model.state_dict())) == (1, keys)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(tensors.DEVICE)
    assert relative_error(logits(loaded), expected) < 0.06


@pytest.mark.parametrize(("kind", "activation"), [("llama", "silu"), ("gemma", "gelu_tanh")])
def test_warmup_builds_a_models_gated_kernel_for_its_own_activation(tuned, monkeypatch, kind, activation):
    tuned("gated_bf16", 256, 64)
    dispatch.patch(model := build(kind).to(tensors.DEVICE), fuse=True)
    built = stand_in.record_gated_builds(monkeypatch)
    dispatch.warmup(model)
    assert built == {activation}


def test_a_fused_mlp_gives_way_to_hooks_gradients_and_moved_weights(tuned):
    tuned("gated_bf16", 256, 64)
    model = build().to(tensors.DEVICE)
    expected, mlp, seen = logits(model).double(), model.model.layers[0].mlp, []
    dispatch.patch(model, fuse=True)
    with mlp.up_proj.register_forward_hook(lambda *_: seen.append(True)):
        logits(model)
    model(TOKENS.to(tensors.DEVICE)).logits.sum().backward()
    assert seen and mlp.up_proj.weight.grad.any()
    assert relative_error(logits(copy.deepcopy(model).half()), expected) < 0.02
    assert not gated_hits()
    mlp.up_proj.load_state_dict({"weight": torch.zeros(128, 64)})
    with torch.no_grad():
        assert not mlp(normal(3, 64)).any()
    assert gated_hits() == 1


@pytest.mark.parametrize("form", [None, "fp8"])
def test_savers_that_drop_shared_tensors_keep_both_halves(tmp_path, form):
    model = build(mlp_bias=True).to(tensors.DEVICE)
    dispatch.patch(model, form)
    expected = {key: each.float().cpu() for key, each in copy.deepcopy(model).state_dict().items()}
    assert dispatch.patch(model, fuse=True).fused
    torch.save(model, whole := io.BytesIO())
    accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    safetensors.torch.save_model(torch.load(io.BytesIO(whole.getvalue()), weights_only=False), tmp_path / "other")
    for name in ("model.safetensors", "other"):
        saved = {key: each.float() for key, each in safetensors.torch.load_file(tmp_path / name).items()}
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)
    up = model.model.layers[0].mlp.up_proj
    assert up.state_dict()["weight"].data_ptr() == up.weight.data_ptr()
    assert up.state_dict(keep_vars=True)["weight"] is up.weight


@pytest.mark.parametrize("built_for_inference", [False, True])
def test_fusing_does_not_depend_on_inference_mode(tuned, built_for_inference):
    tuned("gated_bf16", 256, 64)
    with torch.inference_mode(built_for_inference):
        model = build().to(tensors.DEVICE)
    expected = logits(model).double()
    with torch.inference_mode(not built_for_inference):
        dispatch.patch(model, fuse=True)
    assert relative_error(logits(model), expected) < 0.02
    assert gated_hits() == 1
    assert {each.is_inference() for each in model.parameters()} == {built_for_inference}


@pytest.mark.parametrize("strict", [False, True])
def test_a_fused_mlp_exports_under_its_own_signature(strict):
    mlp, x = build().model.layers[0].mlp.to(tensors.DEVICE).requires_grad_(False), normal(5, 64)
    expected = mlp(x)
    assert dispatch.patch(mlp, fuse=True).fused
    program = torch.export.export(mlp, (x[:3],), dynamic_shapes={"x": {0: torch.export.Dim.AUTO}}, strict=strict)
    assert relative_error(program.module()(x), expected.double()) < 0.01


def test_an_mlp_that_computes_something_else_is_left_alone():
    assert not dispatch.patch(build(hidden_act="gelu_10"), fuse=True).fused
    model = build()
    mlp = model.model.layers[0].mlp
    for other in (torch.nn.LayerNorm(128, elementwise_affine=False), torch.nn.ConstantPad1d((0, 1), 0)):
        mlp.act_fn = other
        assert not dispatch.patch(model, fuse=True).fused
    mlp.act_fn = torch.nn.SiLU()
    mlp.__class__ = type("Scaled", (type(mlp),), {"forward": lambda self, x: 2 * super(type(self), self).forward(x)})
    assert not dispatch.patch(model, fuse=True).fused
