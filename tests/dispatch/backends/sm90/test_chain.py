"""Kernels that overlap give the bits of the same kernels run one after another."""

import pytest
import torch

from dispatch.backends import best_guess, get_backend
from dispatch.backends.activations import Activation
from dispatch.backends.elementwise.launch import ElementwiseLaunch, RowLayout
from dispatch.backends.elementwise.program import ElementwiseSpec
from dispatch.backends.quantization import Quantization, ScaleMode
from dispatch.backends.sm90 import program
from dispatch.backends.sm90.pipeline_depth import with_deepest_pipeline
from dispatch.ops.elementwise import empty_results
from tests.builders import H100, sm90
from tests.dispatch.backends.gemms import Gemm, make_call
from tests.dispatch.backends.real_gpu import addresses
from tuning_tables import Op

SCALES = {Op.BF16: ScaleMode.NONE, Op.FP8_ROW_FAST: ScaleMode.TOKEN, Op.FP8_BLOCK: ScaleMode.GROUP}
REPLAYS = 2000


class Chain:
    """Layers of add and norm, gate-up, gate and down. They share their buffers, as an engine's layers do.

    The first of the three norms stores its sum, and the second leaves its own to the third.
    """

    def __init__(self, gpu, op, m, hidden, inner, config_for):
        self.gpu, self.config_for, quantization = gpu, config_for, Quantization(SCALES[op])
        self.up, self.down = (
            [Gemm(make_call(op, m, n, k), gpu.device, seed) for seed in range(3)]
            for n, k in ((2 * inner, hidden), (hidden, inner))
        )
        self.x, self.norm = (torch.randn(rows, hidden, device=gpu.device).bfloat16() for rows in (m, 1))
        self.sums, self.outs = ([torch.empty_like(self.x) for _ in range(2)] for _ in range(2))
        self.y, self.wide = self.outs[0], self.x.new_empty(m, 2 * inner)
        self.normed, self.gated = (
            dict(zip(("out", "scales"), empty_results(self.x, m, width, quantization), strict=False))
            for width in (hidden, inner)
        )
        add_norm = ElementwiseSpec(norm=True, residual=True, quantization=quantization)
        self.small = (
            (add_norm, RowLayout(m, *[hidden] * 3)),
            (add_norm._replace(drops_sum=True), RowLayout(m, *[hidden] * 3)),
            (add_norm._replace(earlier=True), RowLayout(m, *[hidden] * 4)),
            (ElementwiseSpec(activation=Activation.SILU, quantization=quantization), RowLayout(m, inner, 2 * inner)),
        )

    def launches(self, overlapped):
        """Each with its tensors by name."""
        *norms, gate = (
            ElementwiseLaunch(work, rows._replace(releases_early=True), 0, 1e-5, dependent=overlapped)
            for work, rows in self.small
        )

        def gemm(own, tokens, d):
            call = own.call._replace(dependent=overlapped, constant_weights=overlapped)
            launch = get_backend("sm90").prepare(self.config_for(call), call, 0, self.gpu.limits)
            return launch, {
                "a": tokens["out"],
                "scale_a": tokens.get("scales"),
                "w": own.w,
                "scale_w": own.scale_w,
                "d": d,
            }

        terms = (
            {"x": self.x, "residual": self.x, "sum": self.sums[0]},
            {"x": self.outs[0], "residual": self.sums[0]},
            {"x": self.outs[1], "earlier": self.outs[0], "residual": self.sums[0], "sum": self.sums[1]},
        )
        found = []
        for at, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            found += [
                (norms[at], {**terms[at], "weight": self.norm, **self.normed}),
                gemm(up, self.normed, self.wide),
                (gate, {"x": self.wide, **self.gated}),
                gemm(down, self.gated, self.outs[at % 2]),
            ]
        return found

    def run(self, launches, seed=0):
        def launch_all(stream, **_):
            for launch, tensors in launches:
                launch(stream, **addresses(tensors))

        every = {f"{at} {name}": each for at, (_, tensors) in enumerate(launches) for name, each in tensors.items()}
        self.gpu.run(launch_all, seed=seed, **every)
        return self.y.clone()

    def capture(self, overlapped):
        launches, graph = self.launches(overlapped), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for launch, tensors in launches:
                launch(torch.cuda.current_stream().cuda_stream, **addresses(tensors))
        return graph


def check_small_chain(gpu, op, tile, **fields):
    chain = Chain(gpu, op, 3, 384, 128, lambda _: sm90(*tile, op, num_pipeline_stages=2, **fields))
    for seed in range(2):
        chain.x.normal_()
        overlapped = chain.run(chain.launches(True), seed)
        assert overlapped.isfinite().all()
        assert torch.equal(overlapped, chain.run(chain.launches(False)))


@pytest.mark.parametrize(
    ("op", "tile", "fields"),
    [
        (Op.BF16, (8, 64), {"swap_operands": True, "schedule": "TILE1D"}),
        (Op.FP8_BLOCK, (8, 128), {"swap_operands": True}),
    ],
)
def test_a_small_chain(hopper, op, tile, fields):
    check_small_chain(hopper, op, tile, **fields)


def test_tokens_that_are_loaded_before_the_wait_would_be_seen(emulated, monkeypatch):
    hasty = program.sources()["producer.cuh"].replace("#endif\n  grid_dependency_wait();", "#endif")
    monkeypatch.setitem(program.sources(), "producer.cuh", hasty)
    monkeypatch.setattr("dispatch.backends.sm90.dense.program", program.program.__wrapped__)
    with pytest.raises(AssertionError):
        check_small_chain(emulated, Op.BF16, (8, 64), swap_operands=True, schedule="TILE1D")


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["real"], indirect=True)
@pytest.mark.parametrize(
    ("op", "m", "fields"),
    [
        *((op, m, None) for op in SCALES for m in (1, 48)),
        (Op.FP8_BLOCK, 300, {"cluster_shape": (1, 2, 1), "partitioned_multicast": True, "schedule": "TILE1D"}),
        (Op.FP8_ROW_FAST, 16, {"splits": 2}),
        (Op.BF16, 130, {"cluster_shape": (2, 1, 1), "num_consumer": 2, "ping_pong": True, "schedule": "TILE1D"}),
    ],
)
def test_thousands_of_replays_with_new_inputs_and_reloaded_weights(hopper, op, m, fields):
    def config_for(call):
        return sm90(64, 64, op, **fields) if fields else best_guess(call.problem, hopper.limits)

    chain = Chain(hopper, op, m, 2048, 3072, config_for)
    graphs, wrong = [chain.capture(overlapped) for overlapped in (True, False)], torch.zeros((), device="cuda")
    for replay in range(REPLAYS):
        if replay % 100 == 0:
            chain.up[0].w.view(torch.uint8).copy_(chain.up[0].w.view(torch.uint8).roll(1, 0))
        chain.x.normal_()
        graphs[0].replay()
        overlapped = chain.y.clone()
        graphs[1].replay()
        wrong += (overlapped != chain.y).any()  # NaN counts too
    assert not wrong.item()
    assert chain.y.any()


@pytest.mark.parametrize(("m", "attributes"), [(256, 1), (257, 0)])
def test_a_small_kernel_starts_early_only_with_few_rows(emulated, monkeypatch, m, attributes):
    shapes = []
    monkeypatch.setattr(emulated._driver, "cuLaunchKernelEx", lambda shape, *_: shapes.append(shape) or (0,), False)
    ElementwiseLaunch(ElementwiseSpec(), RowLayout(m, 128, 128), 0)(0, x=0, out=0)
    assert [shape.numAttrs for shape in shapes] == [attributes]


def test_a_ring_is_filled_only_where_its_block_has_an_sm_to_itself():
    config = sm90(8, 32, swap_operands=True, block_tile_shape=(8, 32, 512))
    assert with_deepest_pipeline(config, Op.FP8_ROW, 1, 4096, H100).num_pipeline_stages == 11
    assert with_deepest_pipeline(config, Op.FP8_ROW, 1, 8192, H100) is config
    assert with_deepest_pipeline(config, Op.FP8_ROW, 257, 32, H100) is config
