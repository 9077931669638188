import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune

import dispatch
from dispatch.nn import Fp8Linear, Int4Linear, Linear, MxLinear
from dispatch.tensors.observers import may_convert
from tuner.workloads import from_file
from tuning_tables import InputError

FP8 = torch.float8_e4m3fn
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tiny_llama():
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "vocab_size": 96,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True)).bfloat16().eval()


def error(out, expected):
    return ((out.float() - expected.float()).norm() / expected.float().norm()).item()


def test_patch_keeps_results_keys_ties_and_hooks():
    model, tokens, seen = tiny_llama(), torch.tensor([[1, 2, 3]]), []
    model.lm_head.register_forward_hook(lambda *_: seen.append(1))
    keys, expected = list(model.state_dict()), model(tokens).logits
    report = dispatch.patch(model, skip=["*.1.mlp.up_proj"])
    assert torch.equal(model(tokens).logits, expected)
    assert (list(model.state_dict()), len(seen)) == (keys, 2)
    assert isinstance(model.lm_head, Linear)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (report.patched, report.hits, report.untouched) == (14, 0, {"model.layers.1.mlp.up_proj": "skipped"})
    assert "8 x bf16 N=64 K=64: miss at every M" in str(report)


@pytest.mark.parametrize(
    ("form", "kind", "allowed"),
    [
        ("fp8", Fp8Linear, 0.1),
        ("fp8_fast", Fp8Linear, 0.1),
        ("fp8_block", Fp8Linear, 0.1),
        ("mxfp8", MxLinear, 0.1),
        ("mxfp4", MxLinear, 0.3),
        ("int4", Int4Linear, 0.3),
    ],
)
def test_patch_quantises_all_but_the_head_and_the_result_can_be_saved(form, kind, allowed):
    model, tokens = tiny_llama(), torch.tensor([[1, 2, 3]])
    expected = model(tokens).logits
    report = dispatch.patch(model, quantize=form)
    assert (sum(type(layer) is kind for layer in model.modules()), list(report.untouched)) == (14, ["lm_head"])
    assert 0 < error(out := model(tokens).logits, expected) < allowed
    torch.save(model.state_dict(), saved := io.BytesIO())
    saved.seek(0)
    dispatch.patch(other := tiny_llama(), quantize=form)
    other.load_state_dict(torch.load(saved))
    assert torch.equal(other(tokens).logits, out)
    assert torch.equal(copy.deepcopy(model).float().type(torch.float64).bfloat16()(tokens).logits, out)
    stored = {torch.int32, torch.bfloat16} if form == "int4" else {FP8, torch.float32, torch.uint8}
    assert {buffer.dtype for buffer in model.half().model.layers.buffers()} <= stored


def test_patch_leaves_alone_what_it_cannot_know():
    class Custom(torch.nn.Linear):
        pass

    model = torch.nn.Sequential(Custom(16, 16), torch.nn.Linear(16, 10), torch.nn.TransformerEncoderLayer(16, 2, 32))
    model.append(prune.l1_unstructured(torch.nn.Linear(16, 16), "weight", 0.5))
    report = dispatch.patch(model, quantize="fp8")
    assert not any(isinstance(layer, Fp8Linear) for layer in model.modules())
    assert len(report.untouched) == 6
    with pytest.raises(InputError, match="int3"):
        dispatch.patch(model, quantize="int3")


@pytest.mark.parametrize("form", ["fp8", "mxfp4"])
def test_a_model_that_casts_its_input_to_the_weights_dtype_keeps_those_layers(form):
    config = transformers.T5Config(vocab_size=96, d_model=64, d_kv=32, d_ff=128, num_layers=1, num_heads=2)
    model, tokens = transformers.T5EncoderModel(config).bfloat16().eval(), torch.tensor([[1, 2, 3]])
    expected = model(tokens).last_hidden_state
    assert [name[-3:] for name in dispatch.patch(model, quantize=form).untouched] == [".wo"]
    assert 0 < error(model(tokens).last_hidden_state, expected) < 0.3


def test_an_mx_checkpoint_in_another_format_is_refused():
    layer = MxLinear(32, 16, format="mxfp8")
    layer.load_state_dict(layer.state_dict() | {"weight_scale": torch.ones(16, 1).to(torch.float8_e8m0fnu)})
    assert layer.weight_scale.unique().tolist() == [127]
    for name, shape in (("weight", (16, 32)), ("weight_scale", (16, 1))):
        with pytest.raises(RuntimeError, match="e5m2"):
            layer.load_state_dict(layer.state_dict() | {name: torch.ones(shape).to(torch.float8_e5m2)})


@pytest.mark.parametrize("form", [None, "fp8", "mxfp4", "int4"])
def test_a_patched_model_can_be_exported_and_traced(form):
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(32, 16)).bfloat16().requires_grad_(False),
        torch.randn(5, 32).bfloat16(),
    )
    dispatch.patch(model, quantize=form)
    exported = torch.export.export(model, (x[:3],), dynamic_shapes=[{0: torch.export.Dim("m")}]).module()
    assert torch.equal(exported(x), model(x))
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


def test_a_watched_tensor_never_reaches_a_conversion_kernel(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    verdicts = []
    for run in (lambda call: call, make_fx):
        run(lambda x: verdicts.append(may_convert(x)) or x + 1)(torch.ones(2))
    assert (*verdicts, may_convert(torch.ones(2).as_subclass(type("Own", (torch.Tensor,), {})))) == (True, False, False)


@pytest.mark.parametrize(
    ("tensors", "op"),
    [
        ({"weight_scale": torch.full((144, 1), 0.5).bfloat16()}, "fp8_row"),
        ({"weight_scale": torch.full((144,), 0.5), "input_scale": torch.tensor([0.02])}, "fp8_row"),
        ({"weight_scale": torch.tensor(0.5), "input_scale": torch.tensor(0.02)}, "fp8_tensor"),
        ({"weight_scale_inv": torch.full((2, 2), 0.5)}, "fp8_block"),
    ],
)
def test_checkpoints_load_in_their_usual_forms(tensors, op):
    weight, x = torch.randn(144, 256).to(FP8), torch.randn(2, 3, 256).bfloat16()
    model = torch.nn.Sequential(Fp8Linear(256, 144, bias=False))
    model.load_state_dict({f"0.{name}": tensor for name, tensor in (tensors | {"weight": weight}).items()})
    assert error(model(x), x.float() @ weight.float().T / 2) < 0.04
    assert [miss.op for miss in dispatch.stats().by_miss] == [model[0].op] == [op]
    assert set(model[0].state_dict()) == {"weight", *tensors}


@pytest.mark.parametrize(
    ("tensors", "op"),
    [
        ({"weight_scale_inv": torch.full((2, 2), 119, dtype=torch.uint8)}, "fp8_block"),
        ({"weight_scale": torch.full((144, 1), 2**-8).to(torch.float8_e8m0fnu)}, "fp8_row"),
        ({"weight_scale": torch.full((2, 1, 2, 1), 2**-8)}, "fp8_block"),
        ({"weight_scale_inv": torch.tensor(2**-8), "activation_scale": torch.tensor(0.02)}, "fp8_tensor"),
    ],
)
def test_exponents_and_other_libraries_forms_load_with_their_values(tensors, op):
    weight, x, layer = torch.randn(144, 256).to(FP8), torch.randn(3, 256).bfloat16(), Fp8Linear(256, 144, bias=False)
    layer.load_state_dict(tensors | {"weight": weight})
    assert layer.op == op
    assert torch.equal(layer.dequantized(), weight.float() / 256)
    assert error(layer(x), x.float() @ weight.float().T / 256) < 0.04


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"weight": torch.ones(32, 16)}, "not float8"),
        ({"weight_scale": torch.ones(3)}, "per tensor"),
        ({"input_scale": torch.ones(2)}, "one number"),
        ({"activation_scale": torch.ones(2)}, "activation_scale must be one number"),
        ({"weight_scale": torch.ones(32, 1, dtype=torch.int32)}, "int32"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(state, cause):
    layer = Fp8Linear(16, 32)
    with pytest.raises(RuntimeError, match=cause):
        layer.load_state_dict(layer.state_dict() | state)


@pytest.mark.parametrize("quantise", [Fp8Linear.from_linear, lambda layer: MxLinear.from_linear(layer, format="mxfp8")])
def test_a_quantised_layer_at_its_edges(quantise):
    plain = torch.nn.Linear(32, 16, dtype=torch.bfloat16)
    layer, x = quantise(plain), torch.randn(4, 32).bfloat16().requires_grad_()
    layer(x).sum().backward()
    assert error(x.grad, plain.weight.sum(0).expand(4, 32)) < 0.1
    with torch.no_grad():
        x[1, 3], x[2] = torch.nan, 0
        assert layer(x).isnan().all(1).tolist() == [False, True, False, False]
        assert torch.equal(layer(x)[2], plain.bias)
        assert (layer(x[:0]).shape, layer(x[0]).shape, layer(x.float()).dtype) == ((0, 16), (16,), torch.float32)
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(x.float()).dtype == torch.bfloat16
        with pytest.raises(RuntimeError):
            layer(x[:, :16])
        for dtype in (torch.uint8, FP8):
            with pytest.raises(RuntimeError, match="skip="):
                layer(x.to(dtype))


def test_a_pretrained_model_says_the_same_and_its_misses_can_be_swept(tmp_path, monkeypatch):
    try:
        transformers.AutoConfig.from_pretrained(SMALL_MODEL)
    except OSError:
        pytest.skip(f"{SMALL_MODEL} cannot be downloaded")
    monkeypatch.setenv("DISPATCH_MISS_FILE", str(tmp_path / "misses.jsonl"))
    example = Path(__file__).parents[3] / "examples" / "generate.py"
    out = subprocess.check_output([sys.executable, example, SMALL_MODEL, "--tokens", "8", "--device", "cpu"], text=True)
    assert "The same tokens as before patching: True" in out
    weights = {(shape.op, shape.n, shape.k) for shape in from_file(tmp_path / "misses.jsonl").shapes}
    assert weights == {("bf16", n, k) for n, k in [(576, 576), (192, 576), (1536, 576), (576, 1536), (49152, 576)]}
