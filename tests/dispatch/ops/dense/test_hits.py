"""Hits through the public calls: on a GPU, and on the CPU standing in for one."""

import itertools
import logging
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace  # torch 2.16 no longer exports it as torch.jit.trace
from torch.nn import functional

import dispatch
from dispatch.backends import BACKEND_NAMES, get_backend
from dispatch.errors import BuildError, MissError
from dispatch.formats.fp8.fallback import reference_scaled_mm
from tests.dispatch import tensors
from tests.dispatch.tensors import FP8, close, counts, for_engine, normal, scales
from tuning_tables import TorchConfig, find_table, write_table
from tuning_tables.files import user_tables_dir

pytestmark = pytest.mark.usefixtures("gpu_or_stand_in")


@pytest.mark.parametrize(("op", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_linear_and_matmul_hit_from_one_to_four_dimensions(tuned, op, dtype):
    tuned(op)
    weight, bias = normal(512, 256, dtype=dtype), normal(512, dtype=dtype)
    for shape in [(), (5,), (3, 40), (2, 1, 7)]:
        x = normal(*shape, 256, dtype=dtype)
        out, expected = dispatch.linear(x, weight, bias), functional.linear(x, weight, bias)
        assert (out.shape, out.stride(), out.dtype) == (expected.shape, expected.stride(), expected.dtype)
        close(out, expected)
        close(dispatch.matmul(x, weight.t()), x @ weight.t())
    assert counts() == (8, 0)


def test_every_layout_gives_torchs_result(tuned):
    tuned("bf16")
    big = normal(6, 40, 600)
    inputs = {
        "padded": (big[0, :, :256], True),
        "last token": (big[:, -1:, 8:264], True),
        "unevenly sliced": (big[:, :7, :256], False),
        "strided": (big[0, :, :512:2], False),
        "transposed": (normal(256, 40).t(), False),
        "expanded": (normal(1, 256).expand(40, 256), False),
        "misaligned": (big[0, :, 1:257], False),
        "odd stride": (normal(40, 259)[:, :256], False),
    }
    weights = [(normal(512, 256), True), (normal(512, 264)[:, :256], True), (normal(256, 512).t(), False)]
    weights += [(normal(512 * 256 + 1)[1:].view(512, 256), False), (normal(1, 256).expand(512, 256), False)]
    biases = [(None, True), (normal(513)[1:], True), (normal(1024)[::2], False), (normal(1, 512), False)]
    for (name, (x, fits)), (weight, good), (bias, plain) in itertools.product(inputs.items(), weights, biases):
        hits, _ = counts()
        close(
            dispatch.linear(x, weight, bias),
            functional.linear(x.float(), weight.float(), None if bias is None else bias.float()),
        )
        assert counts()[0] - hits == (fits and good and plain), name
    assert not any(miss.curable for miss in dispatch.stats().by_miss)


@pytest.mark.parametrize("hit", [True, False])
@pytest.mark.parametrize("fast", [False, True])
def test_every_form_of_scales(tuned, hit, fast):
    for op in ("fp8_tensor", "fp8_row") * hit:
        tuned(op + "_fast" * fast)
    a, b, bias = normal(48, 256, dtype=FP8), normal(512, 256, dtype=FP8).t(), normal(512)
    forms = list(itertools.product([(), (1,), (48,), (48, 1)], [(), (512,), (512, 1), (1, 512)]))
    for shape_a, shape_b in forms:
        operands = (a, b, scales(*shape_a), scales(*shape_b))
        close(dispatch.scaled_mm(*operands, bias, use_fast_accum=fast), reference_scaled_mm("fp8_row", *operands, bias))
    assert counts() == ((len(forms), 0) if hit else (0, len(forms)))


@pytest.mark.parametrize("hit", [True, False])
@pytest.mark.parametrize(("m", "n", "k"), [(48, 576, 512), (1, 576, 512), (131, 256, 768), (6, 2112, 320)])
def test_block_scales_in_either_layout(tuned, hit, m, n, k):
    if hit:
        tuned("fp8_block", n, k)
    a, b = normal(m, k, dtype=FP8), normal(n, k, dtype=FP8).t()
    scale_a, scale_b = scales(m, -(-k // 128)), scales(-(-k // 128), -(-n // 128))
    for of_a, of_b in itertools.product(*((each, each.t().contiguous().t()) for each in (scale_a, scale_b))):
        close(dispatch.scaled_mm(a, b, of_a, of_b), reference_scaled_mm("fp8_block", a, b, scale_a, scale_b))
    assert counts() == ((4, 0) if hit else (0, 4))


def test_output_forms(tuned):
    tuned("fp8_tensor")
    operands = (normal(48, 256, dtype=FP8), normal(512, 256, dtype=FP8).t(), scales(), scales())
    expected, wide = (
        reference_scaled_mm("fp8_tensor", *operands),
        torch.zeros(48, 520, device=tensors.DEVICE, dtype=torch.bfloat16),
    )
    out = wide[:, :512]
    assert dispatch.scaled_mm(*operands, out=out) is out
    close(out, expected)
    assert not wide[:, 512:].any()
    for dtype in (torch.float16, torch.float32):
        result = dispatch.scaled_mm(*operands, out_dtype=dtype)
        assert result.dtype == dtype
        close(result, expected)
    assert counts() == (2, 1)


def test_no_tokens_give_an_empty_result(tuned):
    tuned("bf16")
    assert dispatch.linear(normal(3, 0, 256), normal(512, 256)).shape == (3, 0, 512)
    a, b = normal(0, 256, dtype=FP8), normal(512, 256, dtype=FP8).t()
    assert dispatch.scaled_mm(a, b, scales(0, 1), scales(1, 512)).shape == (0, 512)
    assert dispatch.scaled_mm(a, b, scales(), scales()).shape == (0, 512)
    assert counts() == (0, 0)


def test_autocast_inference_mode_and_gradients(tuned):
    tuned("bf16")
    x, weight = normal(4, 256, dtype=torch.float32), torch.nn.Parameter(normal(512, 256))
    with torch.inference_mode():
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(tensors.DEVICE, dtype):
                for given in (x, x.bfloat16()):
                    out = dispatch.linear(given, weight)
                    assert out.dtype == dtype
                    close(out, functional.linear(given, weight))
    assert counts()[0] == 2
    dispatch.linear(x.bfloat16(), weight).sum().backward()
    close(weight.grad, x.sum(0).expand(512, 256))


def test_transforms_and_tracers_see_torchs_op(tuned):
    tuned("bf16")
    x, weight = normal(3, 4, 256), normal(512, 256)
    dispatch.linear(x[0], weight)
    close(torch.vmap(lambda each: dispatch.linear(each, weight))(x), x @ weight.T)
    traced = make_fx(lambda each: dispatch.linear(each, weight))(x[0])
    close(traced(x[1]), x[1] @ weight.T)


def test_one_compiled_graph_uses_the_row_of_each_m(tuned):
    configs = tuned("bf16"), tuned("fp8_row")
    weight, b, scale_b = normal(512, 256), normal(512, 256, dtype=FP8).t(), scales(1, 512)

    def both(x, a, scale_a):
        return dispatch.linear(x * 2, weight) + dispatch.scaled_mm(a, b, scale_a, scale_b)

    torch._dynamo.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="inductor" if weight.is_cuda else "aot_eager")
    for m, stance in ((8, "default"), (2048, "fail_on_recompile")):
        arguments = (normal(m, 256), normal(m, 256, dtype=FP8), scales(m, 1))
        with torch.compiler.set_stance(stance):
            out = compiled(*arguments)
        torch.testing.assert_close(out, both(*arguments), rtol=0.02, atol=0.6)
    assert {(use.row.config, use.calls) for use in dispatch.stats().by_row} == {
        (c, 2) for pair in configs for c in pair
    }
    torch.library.opcheck(torch.ops.gemm_dispatch.linear, (arguments[0], weight, None))


def test_a_kernel_that_does_not_build_costs_one_warning(tuned, monkeypatch, caplog):
    def refuse(*_):
        raise BuildError("planted")

    small, _ = tuned("bf16")
    monkeypatch.setattr(get_backend(small.backend), "build", refuse)
    for m in (4, 5, 4):
        x, weight = normal(m, 256), normal(512, 256)
        close(dispatch.linear(x, weight), x @ weight.T)
    assert counts() == (0, 3)
    assert not any(miss.curable for miss in dispatch.stats().by_miss)
    assert len([record for record in caplog.records if record.levelno == logging.WARNING]) == 1


def test_the_heuristic_runs_our_kernel_and_still_counts_a_miss(monkeypatch):
    dispatch.configure(on_miss="heuristic")
    x, weight = normal(70, 264), normal(520, 264)
    monkeypatch.setattr("dispatch.ops.dense.half.torch_linear", None)
    close(dispatch.linear(x, weight), x @ weight.T)
    assert counts() == (0, 1)


@pytest.mark.parametrize("form", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("hit", [True, False])
def test_the_mx_layer(tuned, form, hit):
    layer = dispatch.nn.MxLinear.from_linear(
        torch.nn.Linear(384, 512, True, tensors.DEVICE, torch.bfloat16), format=form
    )
    if hit:
        tuned(form, 512, 384)
    weight = dispatch.mx.dequantize_reference(layer.weight, layer.weight_scale, torch.float64)
    with torch.no_grad():
        for x in (normal(3, 384), normal(2, 100, 384)):
            exact = x.double() @ weight.T + layer.bias
            assert (layer(x) - exact).norm() < 0.002 * exact.norm()
    assert counts() == ((2, 0) if hit else (0, 2))


def raced_vllm(time_us):
    mine = find_table("mine").table
    rows = [replace(row, origin=row.origin.model_copy(update={"rivals_us": {"vllm": time_us}})) for row in mine.rows]
    write_table(mine.with_rows(rows), user_tables_dir())
    dispatch.configure(rival="vllm")


def test_an_engines_call_forms_hit_unless_the_row_lost_to_its_kernel(tuned):
    """As vLLM passes them: parameters, weight scales [N, 1] or [1], and token scales [M, 1] or [1]."""

    def parameter(tensor):
        return torch.nn.Parameter(tensor, requires_grad=False)

    tuned("fp8_row_fast"), tuned("fp8_tensor_fast")
    raced_vllm(11.0)
    b, bias = parameter(normal(512, 256, dtype=FP8).t()), parameter(normal(512))
    for m, per_token, shape_b in itertools.product((1, 40, 300), (True, False), ((512, 1), (1,), ())):
        operands = (normal(m, 256, dtype=FP8), b, scales(m, 1) if per_token else scales(1), parameter(scales(*shape_b)))
        close(for_engine(*operands, bias), reference_scaled_mm("fp8_row", *operands, bias))
    raced_vllm(9.0)
    assert for_engine(*operands, bias) is None
    assert (counts(), dispatch.stats().by_miss[0].curable) == ((18, 1), False)


@pytest.mark.parametrize(("vllm_us", "guessed"), [(11.5, True), (10.5, False)])
def test_in_an_engine_a_guess_runs_only_where_similar_weights_won_clearly(tuned, vllm_us, guessed):
    tuned("fp8_row_fast", 512, 256), tuned("fp8_row_fast", 768, 512)
    raced_vllm(vllm_us)
    dispatch.configure(on_miss="guarded")
    for m, n, expected in ((5, 640, guessed), (300, 640, False), (5, 1280, False)):
        operands = (normal(m, 384, dtype=FP8), normal(n, 384, dtype=FP8).t(), scales(m, 1), scales(n, 1))
        out = for_engine(*operands)
        assert (out is not None) == expected
        if expected:
            close(out, reference_scaled_mm("fp8_row", *operands))
    assert (counts(), {miss.curable for miss in dispatch.stats().by_miss}) == ((0, 3), {True})


def test_in_an_engine_a_torch_row_that_beat_it_runs_torchs_call(tuned):
    tuned("fp8_row_fast", configs=[TorchConfig()] * 2)
    operands = (normal(48, 256, dtype=FP8), normal(512, 256, dtype=FP8).t(), scales(48, 1), scales(512, 1))
    raced_vllm(11.0)
    close(for_engine(*operands), reference_scaled_mm("fp8_row", *operands))
    assert dispatch.stats().torch_hits == 1
    assert for_engine(*operands[:3], operands[3].half()) is None
    raced_vllm(9.0)
    assert (for_engine(*operands), counts()[1]) == (None, 1)


@pytest.mark.parametrize("which", range(3))
def test_a_negated_view_and_a_tensor_with_no_memory_are_not_read_as_stored(tuned, which):
    tuned("bf16")
    operands = [normal(4, 256), normal(512, 256), normal(512)]
    dispatch.linear(*operands)
    plain = operands[which]
    zeros = torch._efficientzerotensor(plain.shape, dtype=plain.dtype, device=plain.device)
    for odd, value in ((torch._neg_view(plain), -plain), (zeros, 0 * plain)):
        given, meant = ([each if at == which else operands[at] for at in range(3)] for each in (odd, value))
        close(dispatch.linear(*given), functional.linear(*meant))
    assert counts() == (1, 2)


def test_negated_scales_outputs_and_layer_inputs(tuned):
    tuned("fp8_row"), tuned("mxfp4")
    a, b, scale_a, scale_b = normal(48, 256, dtype=FP8), normal(512, 256, dtype=FP8).t(), scales(48, 1), scales(1, 512)
    expected = dispatch.scaled_mm(a, b, scale_a, scale_b)
    close(dispatch.scaled_mm(a, b, torch._neg_view(scale_a), scale_b), -expected)
    close(dispatch.scaled_mm(a, b, scale_a, torch._neg_view(scale_b)), -expected)
    close(dispatch.scaled_mm(a, b, scale_a, scale_b, out=torch._neg_view(normal(48, 512))), expected)
    x = normal(4, 256)
    for layer in quantised_layers():
        torch.testing.assert_close(layer(torch._neg_view(x)), layer(-x), rtol=0.02, atol=0.02)


def test_an_mx_weight_of_another_type_does_not_take_a_plain_ones_route(tuned):
    class Marked(torch.Tensor):
        pass

    tuned("mxfp4")
    x, (weight, exponents) = normal(4, 256), dispatch.mx.quantize(normal(512, 256))
    close(dispatch.mx_linear(x, weight, exponents), dispatch.mx_linear(x, weight.as_subclass(Marked), exponents))
    with torch.autocast(tensors.DEVICE, torch.float16):
        assert dispatch.mx_linear(x, weight, exponents).dtype == torch.float16
    assert counts() == (1, 2)


def quantised_layers():
    plain = torch.nn.Linear(256, 512, True, tensors.DEVICE, torch.bfloat16).requires_grad_(False)
    return dispatch.nn.Fp8Linear.from_linear(plain), dispatch.nn.MxLinear.from_linear(plain)


@pytest.mark.filterwarnings("ignore")
def test_tracers_see_all_that_a_quantised_layer_does(tuned):
    tuned("fp8_row"), tuned("mxfp4")
    first, second, (fp8, mx) = normal(4, 256), normal(4, 256), quantised_layers()
    for layer, traced in [(fp8, make_fx(fp8)(first)), (mx, make_fx(mx)(first)), (fp8, jit_trace(fp8, first))]:
        torch.testing.assert_close(traced(second), layer(second), rtol=0.02, atol=0.02)


def test_a_lone_token_keeps_its_op_and_its_bits_in_batch_invariant_mode(tuned):
    tuned("fp8_row", invariant=True)
    dispatch.configure(batch_invariant=True)
    plain = torch.nn.Linear(256, 512, False, tensors.DEVICE, torch.bfloat16)
    layer, x = dispatch.nn.Fp8Linear.from_linear(plain, scaling="tensor"), normal(5, 256).round()
    assert torch.equal(layer(x[:1]), layer(x)[:1])
    assert counts() == (2, 0)


@pytest.mark.parametrize("invariant", [False, True])
def test_a_reload_builds_what_the_calls_so_far_will_need(tuned, monkeypatch, invariant):
    dispatch.configure(batch_invariant=invariant)
    operands = (normal(4, 256, dtype=FP8), normal(512, 256, dtype=FP8).t(), scales(), scales())
    with suppress(MissError):
        dispatch.scaled_mm(*operands, out_dtype=torch.float16)
    built = []
    for backend in map(get_backend, BACKEND_NAMES):
        monkeypatch.setattr(backend, "build", lambda config, call, _: built.append((config, call.half_out)))
    small, _ = tuned("fp8_tensor", invariant=invariant)
    assert (small, True) in built
