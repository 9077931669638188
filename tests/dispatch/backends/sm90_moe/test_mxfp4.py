"""The experts' kernels on swizzled MXFP4 weights, on an emulated GPU and on a real one where there is one."""

import pytest
import torch

import dispatch
from dispatch.backends import Call
from dispatch.backends.families.moe import W13Order
from dispatch.backends.sm90_moe.plan import plan
from dispatch.errors import UnsupportedCallError
from tests.builders import H100
from tests.dispatch.backends.real_gpu import RealGpu
from tests.dispatch.backends.sm90_moe.launches import BACKEND, mxfp4_config, prepare, run_layer
from tests.dispatch.experts import Routed, make_experts, make_tokens, mxfp4_weight, with_padded_swizzle
from tuning_tables import Op, Problem
from tuning_tables.configs.sm90_moe import SWIZZLED_ROWS
from tuning_tables.families import Routing

OP = Op.MOE_MXFP4
DECODE = mxfp4_config(8, (192, 3), (128, 2), slices=2, prefetch_bytes=256)
OTHERS = [mxfp4_config(24, (64, 1), (192, 3), fuse_sum=True), mxfp4_config(64, (256, 2), (256, 4))]


def gpt_oss(m, experts=32):
    return Problem(OP, m, 2880, 2880, Routing(experts, 4, experts).dims)


def test_every_config_gives_the_same_bits_where_tiles_pass_each_edge(hopper):
    """As with 2,880, N and K end in half a slice, and the rows in part of a block of scales."""
    experts, routed = (
        make_experts(OP, 3, 320, 448, device=hopper.device),
        make_tokens(19, 448, 3, 2, device=hopper.device),
    )
    routed.x[4] = torch.nan
    routed.topk_ids[7] = torch.tensor([-1, 3])
    first, *others = (run_layer(hopper, each, experts, routed, seed) for seed, each in enumerate([DECODE, *OTHERS]))
    assert all(torch.equal(first.nan_to_num(), other.nan_to_num()) for other in others)
    assert first.isnan().any(1).nonzero().tolist() == [[4]]
    assert torch.equal(run_layer(hopper, DECODE, experts, Routed(*(each[5:6] for each in routed))), first[5:6])


def test_padded_elements_give_the_same_bits(hopper):
    experts, routed = (
        make_experts(OP, 3, 192, 320, device=hopper.device),
        make_tokens(5, 320, 3, 2, device=hopper.device),
    )
    padded = run_layer(hopper, DECODE, with_padded_swizzle(experts), routed)
    assert torch.equal(padded, run_layer(hopper, DECODE, experts, routed))


@pytest.mark.parametrize("absent", ["w13_bias", "w2_bias"])
def test_either_bias_may_be_absent(hopper, absent):
    experts = make_experts(OP, 2, 64, 64, device=hopper.device, **{absent: None})
    run_layer(hopper, DECODE, experts, make_tokens(3, 64, 2, 2, device=hopper.device))


def test_weights_are_exact_over_the_range_of_scales_and_not_finite_above_it(hopper):
    """Expert e has one gated value, in column e, and it is 8. So its output is 8 times that column of w2."""
    count, exponents = 64, torch.cat([torch.arange(67, 193), torch.tensor([193, 255]).repeat(33)])
    elements = torch.randint(256, (1, 192, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    w2, w2_scale = dispatch.mx.pack_experts(elements, exponents.to(torch.uint8).view(1, 192, 1).expand(1, 192, 2))
    w13, w13_scale = dispatch.mx.pack_experts(*(torch.zeros(1, 128, size, dtype=torch.uint8) for size in (96, 6)))
    gates = 7 * torch.eye(count)  # sigmoid(1.702 * 7) is too near 1 for bf16 to tell
    parts = {"w13": w13, "w2": w2, "w13_scale": w13_scale, "w2_scale": w2_scale}
    parts = {name: each.repeat(count, 1, 1) for name, each in parts.items()}
    parts["w13_bias"] = torch.stack([gates, torch.full_like(gates, 1 / 7)], 2).flatten(1)
    experts = make_experts(OP, 1, 64, 192, w2_bias=None)._replace(
        **{name: each.to(hopper.device) for name, each in parts.items()}
    )
    routed = Routed(torch.zeros(count, 192).bfloat16(), torch.ones(count, 1), torch.arange(count).int()[:, None])
    routed = Routed(*(each.to(hopper.device) for each in routed))
    launch, operands = prepare(hopper, DECODE, experts, routed, d := torch.empty_like(routed.x))
    hopper.run(launch, **operands)
    assert torch.equal(d.cpu().double()[:, :126], 8 * mxfp4_weight(w2[0], w2_scale[0]).T[:, :126])
    assert not d[:, 126:].isfinite().any()


@pytest.mark.parametrize(
    ("changes", "n", "reason"),
    [
        ({"swap_operands": False}, 64, "moe_mxfp4 needs swap_operands"),
        ({"direct_store": (True, True)}, 64, "direct_store for gate-up, and none for down"),
        ({"direct_store": ()}, 64, "direct_store for gate-up, and none for down"),
        ({"tile_n": (160, 128)}, 64, "multiple of 64 for each consumer"),
        ({"ping_pong": (False, True)}, 64, "no ping_pong"),
        ({"tile_k": (64, 128)}, 64, "multiple of 128 for moe_mxfp4"),
        ({}, 96, "multiples of 64"),
    ],
)
def test_a_config_that_the_kernel_cannot_run_is_illegal(changes, n, reason):
    assert reason in DECODE.model_copy(update=changes).illegal_reason(OP, H100, n, 128)


@pytest.mark.parametrize("rows", SWIZZLED_ROWS)
def test_a_slice_has_room_for_its_elements_and_every_block_of_scales_that_a_tile_meets(rows):
    blocks = max((first + rows - 1) // 256 - first // 256 + 1 for first in range(0, 5760, rows))
    config = mxfp4_config(8, (rows, rows // 64), (rows, rows // 64), slices=2)
    params = plan(config, Call.contiguous(gpt_oss(1)), H100).launches[1].params
    assert rows * 64 + blocks * 1024 <= params.q_offset == params.slice_stride - 2 * 8 * 128
    assert params.q_offset % 1024 == 0


def test_another_order_of_rows_is_refused():
    with pytest.raises(UnsupportedCallError, match="rows in turn"):
        BACKEND.prepare(DECODE, Call.contiguous(gpt_oss(1)).with_args(w13_order=W13Order.UP_FIRST), 0, H100)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 64, 2048])
def test_the_best_guesses_are_right_at_gpt_osss_sizes(m):
    gpu, experts, routed = (
        RealGpu(),
        make_experts(OP, 4, 2880, 2880, device="cuda"),
        make_tokens(m, 2880, 4, 2, device="cuda"),
    )
    first, *others = (each.config for each in BACKEND.space(gpt_oss(m), gpu.limits)[:40:10])
    expected = run_layer(gpu, first, experts, routed)
    for config in others:
        launch, operands = prepare(gpu, config, experts, routed, d := torch.empty_like(routed.x))
        gpu.run(launch, **operands)
        assert torch.equal(d, expected), config.summary()
