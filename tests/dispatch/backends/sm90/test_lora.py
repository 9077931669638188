"""The LoRA kernels against float64, on the emulator and on a GPU."""

import math

import pytest
import torch

from dispatch.backends import Call, get_backend
from dispatch.backends.families.lora import LoraArgs
from dispatch.backends.sm90.program import Variant
from tests.builders import H100, sm90
from tests.dispatch.adapters import by_launch_name, exact_update, pack, random_lora
from tests.dispatch.backends.gemms import Gemm, build_all, guarded, make_call
from tests.dispatch.backends.real_gpu import addresses
from tuning_tables import Op, Problem
from tuning_tables.families import LORA, Adapters
from tuning_tables.ops import ops_of

SM90 = get_backend("sm90")
TWO, SWAPPED = {"num_consumer": 2}, {"swap_operands": True}
on_gpu = pytest.mark.parametrize("hopper", [pytest.param("real", marks=pytest.mark.gpu)], indirect=True)


class LoraCase:
    def __init__(
        self, gpu, config, op, m, widths, k, *, slots=5, rank=16, wide=False, scaled=True, ranks=None, **fields
    ):
        """With `ranks`, the kernels get packed stacks."""
        self.gpu, self.config = gpu, config
        self.gemm = own = Gemm(make_call(op.dense, m, sum(widths), k, pad=16, **fields), gpu.device)
        x, _ = guarded(torch.randn(m, k, generator=torch.Generator().manual_seed(m)), own.d.dtype, k + 8, gpu.device)
        ids_dtype = torch.int64 if wide else torch.int32
        self.lora = random_lora(x, widths, slots, rank, ids_dtype=ids_dtype, scaled=scaled, size=math.sqrt(k))
        dims, args = Adapters(slots, rank, len(widths)).dims, LoraArgs(slots, widths, k + 8, bool(ranks), wide)
        self.adapters = by_launch_name(pack(self.lora, ranks) if ranks else self.lora)
        if ranks:
            self.adapters["lora_ranks"] = torch.tensor(ranks, dtype=torch.int32, device=gpu.device)
            for each in self.lora.a:
                for slot, own_rank in enumerate(ranks):
                    each[slot, own_rank:] = 0
        self.launch = SM90.prepare(config, own.call._replace(op=op, dims=dims, family_args=args), 0, gpu.limits)
        self.base = {name: getattr(own, name) for name in own.addresses}

    def run(self):
        self.gemm.clear()
        self.gpu.run(self.launch, **self.base, **self.adapters)
        return self.gemm.d

    def wrong(self):
        """As in vLLM, the shrunk tokens are rounded to 16 bits, and so is a GEMM that is expanded afterwards."""
        (base, base_size), (update, size), out = self.gemm.reference(), exact_update(self.lora), self.gemm.d
        op, rounding, exact = self.gemm.call.op, torch.finfo(out.dtype).eps / 2, base + update
        summing = 2e-2 if op.is_fast else 4e-3 if op.is_fp8 else 2e-4
        allowed = 1.01 * rounding * exact.abs() + summing * base_size + (4 * rounding + 1e-4) * size
        allowed += 1.01 * rounding * base.abs() * bool(self.launch._expand)
        return ~((out.double() - exact).abs() <= allowed)

    def check(self):
        out = self.run()
        assert not self.wrong().any(), self.config
        assert int((~self.gemm._d_buffer.isnan()).sum()) == out.numel()


@pytest.mark.parametrize(
    ("op", "tile", "config", "size", "fields"),
    [
        (Op.LORA_BF16, (64, 160), {}, (70, (168, 24, 24), 136), {"bias": True, "rank": 8}),
        (Op.LORA_FP16, (64, 40), {"ping_pong": True, **TWO}, (70, (104,), 72), {"wide": True, "rank": 24}),
        (Op.LORA_FP8_ROW_FAST, (128, 64), TWO, (270, (40, 40), 144), {"scaled": False}),
        (Op.LORA_FP8_ROW, (24, 40), SWAPPED, (21, (56, 8, 24, 8), 1040), {"bias": True, "slots": 14}),
        (Op.LORA_FP8_ROW_FAST, (8, 144), SWAPPED | TWO, (1, (160,), 128), {"rank": 128, "scale_strides": {"w": 0}}),
        (Op.LORA_FP8_BLOCK, (80, 64), SWAPPED, (85, (128, 16), 272), {"half_out": True, "rank": 32, "slots": 3}),
        (Op.LORA_BF16, (24, 40), SWAPPED, (21, (56, 24, 24), 136), {"ranks": (8, 16, 0, 5, 16)}),
        (
            Op.LORA_FP8_ROW_FAST,
            (128, 64),
            TWO,
            (270, (40, 40), 144),
            {"rank": 24, "slots": 4, "ranks": (12, 24, 1, 22)},
        ),
        (Op.LORA_BF16, (128, 64), TWO, (270, (1032, 24, 40), 72), {"rank": 40, "bias": True, "wide": True}),
        (Op.LORA_FP8_BLOCK, (128, 128), TWO, (330, (128, 16), 128), {"rank": 128, "slots": 3, "half_out": True}),
        (Op.LORA_FP8_ROW_FAST, (128, 64), TWO, (270, (40, 40), 144), {"rank": 64, "ranks": (12, 64, 1, 64, 33)}),
        (Op.LORA_FP16, (64, 64), {}, (130, (24, 8), 72), {"rank": 8, "slots": 9}),
    ],
)
def test_the_result_is_right_whatever_unused_slots_and_ids_hold(hopper, op, tile, config, size, fields):
    LoraCase(hopper, sm90(*tile, op, schedule="TILE1D", **config), op, *size, **fields).check()


def test_tokens_with_no_adapter_get_the_plain_gemms_bits_and_a_nan_stays_with_its_own_tokens(hopper):
    op = Op.LORA_FP8_ROW
    layer = LoraCase(hopper, sm90(24, 40, op, schedule="TILE1D", **SWAPPED), op, 21, (56, 40), 128)
    hopper.run(SM90.prepare(layer.config, layer.gemm.call, 0, hopper.limits), **layer.base)
    plain, ids = layer.gemm.d.clone(), layer.lora.ids
    ids.fill_(-1)
    assert torch.equal(layer.run(), plain)
    ids[3], ids[4] = 1, 2
    assert layer.run()[3].isnan().all()
    assert layer.wrong().any(1).nonzero().tolist() == [[3]]
    assert (layer.gemm.d != plain).any(1).nonzero().tolist() == [[3], [4]]


@pytest.mark.parametrize(("tile", "config"), [((24, 64), SWAPPED), ((64, 40), {})])
def test_the_epilogue_of_split_k_with_one_split(emulated, monkeypatch, tile, config):
    of, op = Variant.of, Op.LORA_FP8_ROW
    monkeypatch.setattr(Variant, "of", lambda *given: of(*given)._replace(split=True))
    LoraCase(emulated, sm90(*tile, op, schedule="TILE1D", **config), op, 27, (56, 80), 128, bias=True).check()


@on_gpu
@pytest.mark.parametrize(
    ("op", "tile", "config", "m", "fields"),
    [
        (Op.LORA_FP8_ROW_FAST, (24, 64), {"splits": 2, **SWAPPED}, 21, {"slots": 32, "bias": True}),
        (Op.LORA_BF16, (64, 56), {"splits": 3}, 70, {"rank": 64}),
        (Op.LORA_FP8_ROW_FAST, (128, 256), {"cluster_shape": (2, 1, 1), **TWO}, 1100, {}),
        (Op.LORA_FP8_ROW_FAST, (128, 256), {"cluster_shape": (2, 1, 1), **TWO}, 1100, {"rank": 64}),
    ],
)
def test_splits_and_clusters(hopper, op, tile, config, m, fields):
    LoraCase(hopper, sm90(*tile, op, schedule="TILE1D", **config), op, m, (2048, 520, 504), 2048, **fields).check()


@on_gpu
@pytest.mark.parametrize(
    ("m", "k", "splits"), [(1, 1040, 2), (5, 14336, 7), (5, 8192, 8), (70, 3088, 4), (200, 7168, 3)]
)
def test_the_shrink_kernel_splits_k_among_spare_sms(hopper, m, k, splits):
    op = Op.LORA_FP8_ROW
    layer = LoraCase(hopper, sm90(24, 40, op, schedule="TILE1D", **SWAPPED), op, m, (200,), k)
    assert layer.launch._params.splits == splits
    layer.check()


@on_gpu
@pytest.mark.parametrize(
    ("m", "tile", "config", "slots"), [(16, (16, 64), SWAPPED, 9), (300, (128, 64), TWO, 8), (300, (128, 64), TWO, 9)]
)
def test_a_graph_follows_changes_of_assignment_input_and_adapters(hopper, m, tile, config, slots):
    """The kernel before each GEMM writes its input, so an early read would see the old values."""
    op = Op.LORA_FP8_ROW_FAST
    layer = LoraCase(hopper, sm90(*tile, op, **config), op, m, (2048, 2048), 4096, slots=slots)
    assert bool(layer.launch._expand) == (m > 128 and slots > 8)
    lora, out = layer.lora, layer.gemm.d
    changing = [lora.ids, *lora.a, *lora.b, layer.gemm.scale_a, layer.gemm.a.view(torch.uint8), lora.x]
    states, results = [], []
    for _ in range(7):
        lora.ids.copy_(torch.where((drawn := torch.randint_like(lora.ids, -2, 11)) == 1, 0, drawn))
        for each in changing[1:]:
            each.copy_(each.roll(1, -1))
        layer.check()
        states.append([each.clone() for each in changing])
        results.append(out.clone())
    staged, graph = [each.clone() for each in changing], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for each, source in zip(changing, staged, strict=True):
            each.copy_(source)
        layer.launch(torch.cuda.current_stream().cuda_stream, **addresses(layer.base | by_launch_name(lora)))
    differing = torch.zeros((), dtype=torch.int64, device="cuda")
    for at in torch.randint(len(states), (3000,)).tolist():
        for each, source in zip(staged, states[at], strict=True):
            each.copy_(source)
        graph.replay()
        differing += (out != results[at]).sum()
    assert not differing


@pytest.mark.parametrize("op", [op for op in ops_of(LORA) if op is not Op.LORA_FP16])
def test_the_search_space_is_legal_and_its_best_guesses_compile(op):
    for m in (16, 2048):
        call = Call.contiguous(Problem(op, m, 6144, 4096, Adapters(8, 16, 3).dims))
        configs = [each.config for each in SM90.space(call.problem, H100)]
        assert {config.illegal_reason(op, H100, call.n, call.k) for config in configs} == {None}
        assert build_all([(configs[0], call, H100)]) == [None]
    assert not get_backend("triton").space(call.problem, H100)


@pytest.mark.parametrize(
    ("tile", "config", "m", "rank"), [((24, 40), SWAPPED, 21, 16), ((64, 40), {}, 70, 16), ((128, 128), TWO, 330, 128)]
)
@pytest.mark.parametrize(("size", "scale"), [(5000, 16.0), (5000, -16.0), (200_000, 0.125)])
def test_no_scale_takes_the_shrunk_tokens_past_the_range_of_fp16(hopper, tile, config, m, rank, size, scale):
    """`size` is that of the first token times a row of A."""
    layer = LoraCase(hopper, sm90(*tile, Op.LORA_FP16, **config), Op.LORA_FP16, m, (128,), 128, slots=3, rank=rank)
    x, (a,), (b,), ids, scales = layer.lora
    x[0], ids[0], a[1], scales[1] = size / 128, 1, 1, scale
    b[1] = 0.125 / rank
    layer.check()
    assert abs(layer.gemm.d[0].float().mean() - size * scale / 8) < 0.02 * abs(size * scale / 8)
