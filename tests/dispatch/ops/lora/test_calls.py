"""`lora_linear`: on a GPU, and on the CPU standing in for one."""

import pytest
import torch
from torch.nn import functional

import dispatch
from dispatch.backends import get_backend
from dispatch.formats.fp8.quantize import dequantize_weight, quantize_reference, quantize_weight
from tests.builders import row, sm90, table
from tests.dispatch.adapters import exact_update, random_lora
from tests.dispatch.backends.gemms import relative_error
from tests.dispatch.tensors import counts, dequantized, normal
from tuning_tables import InputError, merge_table
from tuning_tables.families import Adapters
from tuning_tables.files import user_tables_dir
from tuning_tables.weight_formats import Scaling

pytestmark = pytest.mark.usefixtures("gpu_or_stand_in")

WIDTHS, K = (256, 128, 128), 256
ADAPTERS = Adapters(5, 16, len(WIDTHS))


def tune(op, adapters=ADAPTERS):
    merge_table(table(row(op=op, config=sm90(op=op), dims=adapters.dims)), user_tables_dir())
    dispatch.reload()


def operands(op, m):
    """The arguments of a call, and its result in float64."""
    x, weight, bias = normal(m, K), normal(sum(WIDTHS), K) / 16, normal(sum(WIDTHS))
    lora, exact_x, exact_weight = random_lora(x, WIDTHS, ids_dtype=torch.int64), x.double(), weight.double()
    more = {"lora_scales": lora.scales}
    if "fp8" in op:
        blocks = "block" in op
        (values, x_scale), (weight, scale) = (
            quantize_reference(x, groups=blocks),
            quantize_weight(weight, Scaling.BLOCK if blocks else Scaling.ROW),
        )
        if "tensor" in op:
            x_scale, scale = x_scale.mean(), scale.mean()
            exact_x, exact_weight = values.double() * x_scale, weight.double() * scale
        else:
            exact_x, exact_weight = dequantized(values, x_scale), dequantize_weight(weight, scale, blocks).double()
        more |= {"x_quantized": values, "x_scale": x_scale, "weight_scale": scale, "use_fast_accum": "fast" in op}
    exact = functional.linear(exact_x, exact_weight, bias.double()) + exact_update(lora)[0]
    return (
        [x, weight, [each[:, None] for each in lora.a], [each[:, None] for each in lora.b], lora.ids, bias],
        more,
        exact,
    )


@pytest.mark.parametrize("op", ["bf16", "fp8_row", "fp8_tensor_fast", "fp8_block"])
def test_a_hit_and_a_miss_are_both_right(op):
    tune(tuned := f"lora_{op.replace('tensor', 'row')}")
    for m in (20, 70):
        arguments, more, exact = operands(op, m)
        assert relative_error(dispatch.lora_linear(*arguments, **more), exact) < 0.005
    assert counts() == (1, 2)
    (miss,) = (each for each in dispatch.stats().by_miss if each.op == tuned)
    assert "--dims lora_rank=16,lora_slices=3,loras=5" in miss.cure
    assert dispatch.lookup(20, 512, K, tuned, **ADAPTERS._asdict()).hit


def test_the_row_is_that_of_the_adapters_in_use_and_no_ids_is_the_plain_gemm():
    tune("lora_bf16", ADAPTERS._replace(loras=2))
    (x, weight, a, b, ids, bias), more, exact = operands("bf16", 20)
    out = dispatch.lora_linear(x.view(4, 5, K), weight, a, b, ids.view(4, 5), bias, loras=2, **more)
    assert counts() == (1, 0)
    assert relative_error(out, exact.view(4, 5, -1)) < 0.005
    assert torch.equal(dispatch.lora_linear(x, weight, a, b, None, bias), functional.linear(x, weight, bias))


@pytest.mark.parametrize("op", ["fp8_row", "fp8_block"])
def test_the_scales_of_a_batch_may_have_its_leading_shape(op):
    tune(f"lora_{op}")
    (x, weight, a, b, ids, bias), more, exact = operands(op, 20)
    more |= {name: more[name].unflatten(0, (4, 5)) for name in ("x_quantized", "x_scale")}
    out = dispatch.lora_linear(x.view(4, 5, K), weight, a, b, ids.view(4, 5), bias, **more)
    assert relative_error(out, exact.view(4, 5, -1)) < 0.005
    assert counts() == (1, 0)


def test_adapters_that_no_kernel_can_read_take_the_fallback():
    tune("lora_bf16")
    (x, weight, a, b, *rest), more, exact = operands("bf16", 20)
    shifted = torch.cat([a[0].new_zeros(1), a[0].flatten()])[1:].view_as(a[0])
    for stacks in (([shifted, *a[1:]], b), (a, [b[0].mT.contiguous().mT, *b[1:]])):
        assert relative_error(dispatch.lora_linear(x, weight, *stacks, *rest, **more), exact) < 0.005
    assert dispatch.stats().hits == 0


def test_a_compiled_call_hits():
    tune("lora_fp8_row")
    arguments, more, exact = operands("fp8_row", 20)
    compiled = torch.compile(dispatch.lora_linear, backend="aot_eager", fullgraph=True)
    assert relative_error(compiled(*arguments, **more), exact) < 0.005
    assert counts() == (1, 0)


def test_a_nan_stays_with_its_own_tokens_on_the_fallback():
    lora = random_lora(torch.randn(3, 16), (8,), rank=4, scaled=False)
    lora.a[0][1] = 1
    out = dispatch.lora_linear(lora.x, torch.randn(8, 16), lora.a, lora.b, torch.tensor([2, 1, -1]))
    assert out.isnan().sum(1).tolist() == [0, 8, 0]


@pytest.mark.parametrize("hits", [False, True])
def test_it_agrees_with_peft_on_a_batch_of_mixed_ranks(hits):
    peft = pytest.importorskip("peft")
    x, weight = normal(6, K), normal(512, K) / 16
    base = torch.nn.Sequential(torch.nn.Linear(K, 512, bias=False, device="cpu"))
    base[0].weight.data.copy_(weight)
    configs = {
        name: peft.LoraConfig(r=rank, lora_alpha=24, target_modules=["0"], init_lora_weights=False)
        for name, rank in (("low", 4), ("high", 16))
    }
    model = peft.get_peft_model(base, configs["low"], "low")
    model.add_adapter("high", configs["high"])
    a, b, layer = x.new_zeros(2, 16, K), x.new_zeros(2, 512, 16), base[0]
    for slot, (name, config) in enumerate(configs.items()):
        a[slot, : config.r], b[slot, :, : config.r] = layer.lora_A[name].weight.data, layer.lora_B[name].weight.data
    ids, scales = [1, 0, -1, 0, 1, 1], torch.tensor([layer.scaling[name] for name in configs], device=x.device)
    theirs = model.eval()(x.float().cpu(), adapter_names=[[*configs, "__base__"][each] for each in ids])
    if hits:
        tune("lora_bf16", Adapters(2, 16))
    ours = dispatch.lora_linear(x, weight, a, b, torch.tensor(ids, device=x.device), lora_scales=scales)
    assert relative_error(ours.cpu(), theirs.detach().double()) < 0.006
    assert dispatch.stats().hits == hits


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora_b": torch.ones(2, 16, 8)}, "24 wide in all"),
        ({"lora_a": [torch.ones(2, 8, 16)] * 2}, "for every slice"),
        ({"lora_a": torch.ones(2, 8, 16).half()}, "x's dtype"),
        ({"adapter_ids": torch.zeros(3)}, "int32 or int64"),
        ({"adapter_ids": torch.zeros(4, dtype=torch.int32)}, "one for each token"),
        ({"lora_scales": torch.ones(3)}, "each of the 2 slots"),
        ({"weight": torch.ones(24, 16).to(torch.float8_e4m3fn)}, "go together"),
        ({"x": torch.ones(3, 16).to(torch.float8_e4m3fn)}, "x_quantized"),
        ({"lora_scales": 2.0}, "lora_scales must be a tensor"),
        ({"adapter_ids": [0, 1, -1]}, "adapter_ids must be a tensor"),
        ({"loras": 3}, "1 to 2"),
        ({"lora_a": [None]}, "None for both"),
        ({"lora_a": [None, torch.ones(2, 8, 16)], "lora_b": [None, torch.ones(2, 24, 8)]}, "leaves none"),
        ({"lora_a": [None, torch.ones(2, 8, 16), None], "lora_b": [None, torch.ones(2, 8, 8), None]}, "not adjacent"),
    ],
)
def test_bad_input_is_refused(change, message):
    shapes = {"x": (3, 16), "weight": (24, 16), "lora_a": (2, 8, 16), "lora_b": (2, 24, 8)}
    usual = {name: torch.ones(shape) for name, shape in shapes.items()} | {"adapter_ids": torch.tensor([0, 1, -1])}
    with pytest.raises(InputError, match=message):
        dispatch.lora_linear(**usual | change)


def test_warmup_builds_the_kernels_for_both_ends_of_a_row(monkeypatch):
    backend, built = get_backend("sm90"), []
    monkeypatch.setattr(backend, "build", lambda *job: built.append(backend.build_key(*job)))
    wide = row(1, None, op="lora_fp16", config=sm90(op="lora_fp16"), dims=Adapters(8, 64, 1).dims)
    merge_table(table(wide), user_tables_dir())
    dispatch.reload()
    dispatch.warmup(ops="lora_fp16")
    assert {each.expands_after for each in built} == {False, True}


@pytest.mark.parametrize(("scale", "a", "b"), [(16, 0.5, 2**-9), (1 / 16, 128, 2**-9)])
@pytest.mark.parametrize("autocast", [False, True])
def test_an_fp16_miss_overflows_only_if_its_result_does(scale, a, b, autocast):
    """The shrunk token is beyond fp16's range: after its scale in the first case, and before it too in the second."""
    x, a, b = torch.eye(1, 64).half() * 10_000, torch.full((1, 8, 64), a).half(), torch.full((1, 16, 8), b).half()
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        out = dispatch.lora_linear(x, x.new_zeros(16, 64), a, b, torch.tensor([0]), lora_scales=torch.tensor([scale]))
    assert (out.dtype, out.unique().tolist()) == (torch.float16, [1250])


@pytest.mark.parametrize("missing", [(0,), (1,), (2,), (0, 1), (1, 2)])
def test_a_slice_that_is_none_has_no_adapter(missing):
    tune("lora_bf16")
    compiled = torch.compile(dispatch.lora_linear, backend="aot_eager", fullgraph=True, dynamic=False)
    torch._dynamo.reset()
    for m, call in ((20, dispatch.lora_linear), (70, dispatch.lora_linear), (20, compiled)):
        (x, weight, a, b, ids, bias), more, exact = operands("bf16", m)
        base = functional.linear(x.double(), weight.double(), bias.double())
        for at in missing:
            a[at] = b[at] = None
            exact.split(WIDTHS, 1)[at].copy_(base.split(WIDTHS, 1)[at])
        assert relative_error(call(x, weight, a, b, ids, bias, **more), exact) < 0.005
    assert dispatch.stats().hits == 2


def test_an_fp16_miss_rounds_the_shrunk_tokens_as_the_kernel_does():
    """A gives 2049 and 2048, which fp16 cannot tell apart, and B takes their difference."""
    x, a, b = (torch.tensor(each).half() for each in ([[2048, 1]], [[[1, 1], [1, 0]]], [[[1, -1]]]))
    assert dispatch.lora_linear(x, x.new_zeros(1, 2), a, b, torch.tensor([0])).item() == 0


def test_slices_that_are_all_none_give_the_base_gemm():
    x, weight = torch.randn(3, 16), torch.randn(24, 16)
    out = dispatch.lora_linear(x, weight, [None] * 3, [None] * 3, torch.tensor([0, 1, -1]))
    assert torch.equal(out, functional.linear(x, weight))
