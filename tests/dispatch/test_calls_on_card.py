import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

import dispatch
from dispatch import background, runtime
from dispatch.backends import get_backend
from dispatch.cuda import driver
from dispatch.errors import BuildError, MissError
from dispatch.fallback import reference_scaled_mm
from tests.builders import sm90
from tuning_tables import TorchConfig
from tuning_tables.miss_file import read_misses

pytestmark = pytest.mark.gpu
FP8 = torch.float8_e4m3fn


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda").to(dtype)


def scales(*shape):
    return torch.rand(shape, device="cuda") + 0.5


def close(out, expected):
    torch.testing.assert_close(out.float(), expected.float(), rtol=0.02, atol=0.3, equal_nan=True)


def counts():
    stats = dispatch.stats()
    return stats.hits, stats.misses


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
        torch.zeros(48, 520, device="cuda", dtype=torch.bfloat16),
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


def test_wrong_arguments_raise_as_torch_does(tuned):
    tuned("bf16"), tuned("fp8_row")
    x, weight, a, b = normal(4, 256), normal(512, 256), normal(4, 256, dtype=FP8), normal(512, 256, dtype=FP8).t()
    dispatch.linear(x, weight), dispatch.scaled_mm(a, b, scales(4, 1), scales(1, 512))
    for arguments in [(x, weight.half()), (x, weight.cpu()), (x, weight, normal(511)), (x, weight, normal(512).cpu())]:
        with pytest.raises(RuntimeError):
            dispatch.linear(*arguments)
    for bad in [
        (scales(5, 1), scales(1, 512)),
        (scales(4, 1).half(), scales(1, 512)),
        (scales(4, 1), scales(1, 512).cpu()),
    ]:
        with pytest.raises((RuntimeError, ValueError)):
            dispatch.scaled_mm(a, b, *bad)
    assert counts()[0] == 2


def test_autocast_inference_mode_and_gradients(tuned):
    tuned("bf16")
    x, weight = normal(4, 256, dtype=torch.float32), torch.nn.Parameter(normal(512, 256))
    with torch.inference_mode():
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cuda", dtype):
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
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda each: dispatch.linear(each, weight))(x[0])
    close(traced(x[1]), x[1] @ weight.T)


def test_one_compiled_graph_uses_the_row_of_each_m(tuned):
    configs = tuned("bf16"), tuned("fp8_row")
    weight, b, scale_b = normal(512, 256), normal(512, 256, dtype=FP8).t(), scales(1, 512)

    def both(x, a, scale_a):
        return dispatch.linear(x * 2, weight) + dispatch.scaled_mm(a, b, scale_a, scale_b)

    torch._dynamo.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True)
    for m, stance in ((8, "default"), (2048, "fail_on_recompile")):
        arguments = (normal(m, 256), normal(m, 256, dtype=FP8), scales(m, 1))
        with torch.compiler.set_stance(stance):
            out = compiled(*arguments)
        torch.testing.assert_close(out, both(*arguments), rtol=0.02, atol=0.6)
    assert {(use.row.config, use.calls) for use in dispatch.stats().by_row} == {
        (c, 2) for pair in configs for c in pair
    }
    torch.library.opcheck(torch.ops.gemm_dispatch.linear, (arguments[0], weight, None))


def test_capture_of_a_first_hit_and_a_miss_outlives_a_reload(tuned, tmp_path):
    dispatch.configure(miss_file=tmp_path / "misses")
    tuned("bf16")
    x, known, unknown = normal(9, 256), normal(512, 256), normal(64, 256)
    functional.linear(x, unknown)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = dispatch.linear(x, known), dispatch.linear(x, unknown)
    tuned("bf16", configs=[TorchConfig()] * 2)
    x.copy_(normal(9, 256))
    graph.replay(), graph.replay()
    close(outs[0], x @ known.T), close(outs[1], x @ unknown.T)
    dispatch.linear(x, known)
    assert (*counts(), dispatch.stats().torch_hits) == (2, 1, 1)
    runtime.reset()
    assert [(miss.n, miss.captured, miss.curable) for miss in read_misses(tmp_path / "misses").misses] == [
        (64, True, True)
    ]


def test_new_threads_on_their_own_streams(tuned):
    tuned("bf16")
    weight, inputs, start = normal(512, 256), [normal(33, 256) for _ in range(8)], threading.Barrier(8)
    torch.cuda.synchronize()

    def work(x):
        start.wait()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            outs = [dispatch.linear(x, weight) for _ in range(200)]
        stream.synchronize()
        return torch.stack(outs)

    with ThreadPoolExecutor(8) as pool:
        for x, outs in zip(inputs, pool.map(work, inputs), strict=True):
            close(outs, (x @ weight.T).expand_as(outs))
    assert counts() == (1600, 0)


def test_the_tensors_own_card_is_used(tuned):
    if driver.card_count() < 2 or driver.card(1).slug != driver.card(0).slug:
        pytest.skip("needs two like cards")
    tuned("bf16")
    x, weight = normal(4, 256).to(1), normal(512, 256).to(1)
    close(dispatch.linear(x, weight), x @ weight.T)
    assert counts() == (1, 0)


def test_a_kernel_that_does_not_build_costs_one_warning(tuned, monkeypatch, caplog):
    def refuse(*_):
        raise BuildError("planted")

    small, _ = tuned("bf16")
    monkeypatch.setattr(get_backend(small.backend), "build", refuse)
    for m in (4, 5, 4):
        x, weight = normal(m, 256), normal(512, 256)
        close(dispatch.linear(x, weight), x @ weight.T)
    assert counts() == (0, 3)
    assert len([record for record in caplog.records if record.levelno == logging.WARNING]) == 1


def test_torch_serves_while_a_kernel_builds(tuned, tmp_path):
    tuned("bf16")
    dispatch.configure(background_compile=True, cache_dir=tmp_path)
    x, weight = normal(4, 256), normal(512, 256)
    close(dispatch.linear(x, weight), x @ weight.T)
    assert counts() == (0, 1)
    background._builder().shutdown()
    background._builder.cache_clear()
    close(dispatch.linear(x, weight), x @ weight.T)
    assert counts() == (1, 1)


def test_the_heuristic_runs_our_kernel_and_still_counts_a_miss(monkeypatch):
    dispatch.configure(on_miss="heuristic")
    x, weight = normal(70, 264), normal(520, 264)
    monkeypatch.setattr("dispatch.calls.torch_linear", None)
    close(dispatch.linear(x, weight), x @ weight.T)
    assert counts() == (0, 1)


def test_batch_invariance_holds_across_m_and_reloads(tuned):
    if driver.card(0).limits.arch != 90:
        pytest.skip("needs a Hopper card")
    tuned("bf16", 512, 4096, invariant=True)
    dispatch.configure(batch_invariant=True)
    x, weight = normal(700, 4096), normal(512, 4096)
    whole = dispatch.linear(x, weight)
    tuned("bf16", 512, 4096, configs=[sm90(op="bf16", splits=4)] * 2, invariant=True)
    for m in (1, 7, 64, 65, 300):
        assert torch.equal(dispatch.linear(x[:m], weight), whole[:m])
    with pytest.raises(MissError, match="--batch-invariant"):
        dispatch.linear(x, normal(64, 4096))


@pytest.mark.parametrize(
    "options", [{}, {"input_scale": 0.01}, {"scaling": "block"}, {"scaling": "tensor", "input_scale": 0.01}]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fp8_layer_agrees_with_its_cpu_form(tuned, options, dtype):
    layer = dispatch.nn.Fp8Linear.from_linear(torch.nn.Linear(1040, 512, dtype=dtype), **options).requires_grad_(False)
    inputs = [normal(*shape, 1048, dtype=dtype)[..., :1040] for shape in [(1,), (3, 11), (300,)]]
    expected = [layer(x.cpu()) for x in inputs]
    tuned(layer.op, 512, 1040)
    dispatch.reset_stats()
    layer.cuda()
    for x, want in zip(inputs, expected, strict=True):
        torch.testing.assert_close(layer(x).cpu(), want, rtol=0.02, atol=0.01)
    assert counts() == (3, 0)


@pytest.mark.parametrize("groups", [False, True])
def test_the_quantising_kernel_gives_the_references_bits(groups):
    from dispatch.conversion.fp8 import quantize_activations, quantize_reference

    for m, k in [(1, 4096), (300, 14336), (5, 200), (2, 53248)]:
        x = normal(m, k) * normal(m, 1).exp()
        x[-1, :128] = 0
        (elements, scale, ours), expected = quantize_activations(x, groups=groups), quantize_reference(x, groups=groups)
        assert ours
        assert torch.equal(scale, expected[1])
        assert torch.equal(elements.view(torch.uint8), expected[0].view(torch.uint8))


def test_a_dependent_launch_reads_what_the_kernel_before_wrote(tuned):
    layer = dispatch.nn.Fp8Linear.from_linear(torch.nn.Linear(2048, 2048, False, "cuda", torch.bfloat16))
    tuned("fp8_row", 2048, 2048)
    x = normal(48, 2048)

    def chain(between):
        out = x
        for _ in range(30):
            out = layer(out)
            between()
        return out

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.parametrize("form", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("hit", [True, False])
def test_the_mx_layer(tuned, form, hit):
    layer = dispatch.nn.MxLinear.from_linear(torch.nn.Linear(384, 512, True, "cuda", torch.bfloat16), format=form)
    if hit:
        tuned(form, 512, 384)
    weight = dispatch.mx.dequantize_reference(layer.weight, layer.weight_scale, torch.float64)
    with torch.no_grad():
        for x in (normal(3, 384), normal(2, 100, 384)):
            exact = x.double() @ weight.T + layer.bias
            assert (layer(x) - exact).norm() < 0.002 * exact.norm()
    assert counts() == ((2, 0) if hit else (0, 2))


def test_an_engines_call_forms_hit_unless_the_row_lost_to_its_kernel(tuned):
    """As vLLM passes them: parameters, weight scales [N, 1] or [1], and token scales [M, 1] or [1]."""
    from dataclasses import replace

    from dispatch.calls import try_scaled
    from tuning_tables import find_table, write_table
    from tuning_tables.files import user_tables_dir

    def parameter(tensor):
        return torch.nn.Parameter(tensor, requires_grad=False)

    tuned("fp8_row_fast"), tuned("fp8_tensor_fast")
    dispatch.configure(rival="vllm")
    b, bias = parameter(normal(512, 256, dtype=FP8).t()), parameter(normal(512))
    for m, per_token, shape_b in itertools.product((1, 40, 300), (True, False), ((512, 1), (1,), ())):
        operands = (normal(m, 256, dtype=FP8), b, scales(m, 1) if per_token else scales(1), parameter(scales(*shape_b)))
        _, out = try_scaled(*operands, bias, None, torch.bfloat16, True, None, False)
        close(out, reference_scaled_mm("fp8_row", *operands, bias))
    mine = find_table("mine").table
    lost = [replace(row, origin=row.origin.model_copy(update={"rivals_us": {"vllm": 9.0}})) for row in mine.rows]
    write_table(mine.with_rows(lost), user_tables_dir())
    dispatch.reload()
    assert try_scaled(*operands, bias, None, torch.bfloat16, True, None, False)[1] is None
    assert counts() == (18, 1)
