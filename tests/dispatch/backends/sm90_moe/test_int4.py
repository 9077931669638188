"""The experts' kernels on int4 weights, on an emulated GPU and on a real one where there is one."""

import pytest
import torch

import dispatch
from dispatch.backends import Call
from dispatch.backends.activations import Activation
from dispatch.backends.families.moe import W13Order
from dispatch.errors import UnsupportedCallError
from dispatch.formats.int4.packing import grouping_dims
from dispatch.ops.moe.fallback import ExpertWeights
from tests.builders import H100
from tests.dispatch.backends.real_gpu import RealGpu
from tests.dispatch.backends.sm90_moe.launches import BACKEND, prepare, run_layer
from tests.dispatch.experts import Routed, make_experts, make_tokens, tokens_dtype
from tuning_tables import Op, Problem
from tuning_tables.configs.sm90_moe import Sm90MoeConfig, Tiling
from tuning_tables.families import Routing

BF16, FP16 = Op.MOE_INT4_BF16, Op.MOE_INT4_FP16


def config(tile_m, *gemms, **flags):
    """Each GEMM is given as its tile's rows, its tile's K and its number of consumers."""
    tilings = (Tiling(rows, tile_k, tile_m, 3, consumers) for rows, tile_k, consumers in gemms)
    return Sm90MoeConfig.of(tile_m, *tilings, swap_operands=True, **flags)


DECODE = config(8, (128, 256, 2), (64, 128, 1), prefetch_bytes=192)
ONE_CONSUMER = config(24, (128, 128, 1), (256, 256, 2), fuse_sum=True)
WIDE = config(32, (256, 128, 4), (128, 128, 2))


def qwen(m, op=BF16, group_size=128, zero_points=False):
    return Problem(op, m, 768, 2048, Routing(128, 8, 128).dims_with(grouping_dims(group_size, zero_points)))


def check_same_bits(hopper, experts):
    """Check that three configs agree bit for bit, and that NaN stays in its token. Return the tokens and the output."""
    routed = make_tokens(19, 512, 3, 2, device=hopper.device)
    routed.x[4] = torch.nan
    routed.topk_ids[7] = torch.tensor([-1, 3])
    configs = enumerate([DECODE, ONE_CONSUMER, WIDE])
    first, *others = (run_layer(hopper, each, experts, routed, seed) for seed, each in configs)
    assert all(torch.equal(first.nan_to_num(), other.nan_to_num()) for other in others)
    assert first.isnan().any(1).nonzero().tolist() == [[4]]
    return routed, first


def test_every_config_gives_the_same_bits_whatever_the_other_tokens_are(hopper):
    experts = make_experts(BF16, 3, 256, 512, device=hopper.device, group_size=64, zero_points=True)
    routed, first = check_same_bits(hopper, experts)
    assert torch.equal(run_layer(hopper, DECODE, experts, Routed(*(each[5:6] for each in routed))), first[5:6])


@pytest.mark.parametrize(
    ("op", "group_size", "zero_points", "activation"),
    [(BF16, 32, False, Activation.GELU), (FP16, 32, True, Activation.GELU_TANH), (FP16, 128, False, Activation.SILU)],
)
def test_each_type_grouping_and_activation_is_right(hopper, op, group_size, zero_points, activation):
    options = {"group_size": group_size, "zero_points": zero_points, "activation": activation}
    experts = make_experts(op, 2, 128, 256, device=hopper.device, **options)
    run_layer(hopper, DECODE, experts, make_tokens(5, 256, 2, 2, dtype=tokens_dtype(op), device=hopper.device))


@pytest.mark.parametrize(("op", "group_size"), [(BF16, 64), (FP16, 32)])
def test_weights_are_exactly_those_of_dequantize_for_every_code_and_zero_point(hopper, op, group_size):
    """Token t has one gated value, in column t, and it is 32. So its output is 32 times that column of w2."""
    generator, dtype, n, k = torch.Generator().manual_seed(0), tokens_dtype(op), 128, 256
    scales = torch.randn(k, n // group_size, generator=generator).to(dtype) / 64
    scales[3] = 0
    codes, zero_points = (torch.randint(16, shape, generator=generator) for shape in ((k, n), scales.shape))
    down = dispatch.int4.pack(codes, scales, zero_points)
    sizes = torch.tensor([32, 1]).repeat_interleave(n)[:, None].expand(-1, k // group_size)  # silu(32) is 32
    gate_up = dispatch.int4.pack(torch.eye(n, k).long().repeat(2, 1), sizes.to(dtype), 0 * sizes)
    first, second = ([part.to(hopper.device) for part in dispatch.int4.pack_experts([w])] for w in (gate_up, down))
    experts = ExpertWeights(op, first[0], second[0], first[1], second[1])
    experts = experts._replace(w13_zero_points=first[2], w2_zero_points=second[2])
    routed = Routed(torch.eye(n, k, dtype=dtype), torch.ones(n, 1), torch.zeros(n, 1).int())
    routed = Routed(*(each.to(hopper.device) for each in routed))
    launch, operands = prepare(hopper, DECODE, experts, routed, d := torch.empty_like(routed.x))
    hopper.run(launch, **operands)
    assert torch.equal(d.cpu(), 32 * dispatch.int4.dequantize_reference(down).T)


@pytest.mark.parametrize(
    ("changes", "n", "k", "reason"),
    [
        ({"swap_operands": False}, 128, 256, "moe_int4_bf16 needs swap_operands"),
        ({"direct_store": (False, True)}, 128, 256, "direct_store needs"),
        ({"tile_n": (64, 64)}, 128, 256, "128 or 256 for gate-up"),
        ({"tile_n": (128, 192)}, 128, 256, "64, 128 or 256 for down"),
        ({"ping_pong": (True, False)}, 128, 256, "no ping_pong"),
        ({"tile_k": (256, 256)}, 384, 256, "each tile_k to divide"),
        ({"tile_k": (384, 128)}, 384, 256, "each tile_k to divide"),
        ({}, 192, 256, "N to be a multiple of 128, and K of 256"),
        ({}, 128, 384, "N to be a multiple of 128, and K of 256"),
    ],
)
def test_a_config_that_the_kernel_cannot_run_is_illegal(changes, n, k, reason):
    assert reason in DECODE.model_copy(update=changes).illegal_reason(BF16, H100, n, k)


def test_another_order_of_rows_is_refused():
    with pytest.raises(UnsupportedCallError, match="gate's rows first"):
        BACKEND.prepare(DECODE, Call.contiguous(qwen(1)).with_args(w13_order=W13Order.UP_FIRST), 0, H100)


def test_the_best_guess_for_the_costliest_decode_step_compiles_with_no_spill():
    problem = qwen(4096, FP16, 32, True)
    assert BACKEND.build(BACKEND.space(problem, H100)[0].config, Call.contiguous(problem), H100).image


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "group_size", "zero_points"), [(BF16, 128, False), (FP16, 32, True)])
@pytest.mark.parametrize("m", [1, 16, 64, 2048])
def test_the_best_guesses_are_right_at_qwens_sizes(m, op, group_size, zero_points):
    gpu, routed = RealGpu(), make_tokens(m, 2048, 4, 2, dtype=tokens_dtype(op), device="cuda")
    experts = make_experts(op, 4, 768, 2048, device="cuda", group_size=group_size, zero_points=zero_points)
    first, *others = (each.config for each in BACKEND.space(qwen(m, op, group_size, zero_points), gpu.limits)[:40:10])
    expected = run_layer(gpu, first, experts, routed)
    for each in others:
        launch, operands = prepare(gpu, each, experts, routed, d := torch.empty_like(routed.x))
        gpu.run(launch, **operands)
        assert torch.equal(d, expected), each.summary()
