"""What only a real GPU can show: streams, graphs, bits, and the conversion kernels."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

import dispatch
from dispatch import runtime
from dispatch.backends import building
from dispatch.cuda import driver
from dispatch.errors import MissError
from tests.builders import sm90
from tests.dispatch.tensors import FP8, close, counts, normal, scales
from tuning_tables import TorchConfig
from tuning_tables.miss_file import read_misses

pytestmark = pytest.mark.gpu


def test_wrong_arguments_raise_as_torch_does(tuned):
    tuned("bf16"), tuned("fp8_row")
    x, weight, a, b = normal(4, 256), normal(512, 256), normal(4, 256, dtype=FP8), normal(512, 256, dtype=FP8).t()
    dispatch.linear(x, weight), dispatch.scaled_mm(a, b, scales(4, 1), scales(1, 512))
    for arguments in [(x, weight.half()), (x, weight.cpu()), (x, weight, normal(511)), (x, weight, normal(512).cpu())]:
        with pytest.raises(RuntimeError):
            dispatch.linear(*arguments)
    for bad in [
        (scales(5, 1), scales(1, 512)),
        (scales(4, 1).int(), scales(1, 512)),
        (scales(4, 1), scales(1, 512).cpu()),
    ]:
        with pytest.raises((RuntimeError, ValueError)):
            dispatch.scaled_mm(a, b, *bad)
    assert counts()[0] == 2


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


def test_the_tensors_own_gpu_is_used(tuned):
    if driver.gpu_count() < 2 or driver.gpu(1).slug != driver.gpu(0).slug:
        pytest.skip("needs two like GPUs")
    tuned("bf16")
    x, weight = normal(4, 256).to(1), normal(512, 256).to(1)
    close(dispatch.linear(x, weight), x @ weight.T)
    assert counts() == (1, 0)


def test_torch_serves_while_a_kernel_builds(tuned, tmp_path):
    tuned("bf16")
    dispatch.configure(background_compile=True, cache_dir=tmp_path)
    x, weight = normal(4, 256), normal(512, 256)
    close(dispatch.linear(x, weight), x @ weight.T)
    assert counts() == (0, 1)
    building._background().shutdown()
    building._background.cache_clear()
    close(dispatch.linear(x, weight), x @ weight.T)
    assert counts() == (1, 1)


def test_batch_invariance_holds_across_m_and_reloads(tuned):
    if driver.gpu(0).limits.arch != 90:
        pytest.skip("needs a Hopper GPU")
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
    from dispatch.formats.fp8.quantize import quantize_reference
    from dispatch.ops.dense.fp8_input import quantize_activations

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
