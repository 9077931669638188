"""Running the experts' kernels on a GPU, real or emulated, and drawing legal configs for them at random."""

import torch

from dispatch.backends import Call, get_backend
from dispatch.backends.families.moe import MoeArgs, W13Order
from dispatch.ops.moe.fallback import moe_fallback
from tests.builders import H100
from tests.dispatch.backends.gemms import guarded
from tests.dispatch.experts import assert_right, in_order
from tuning_tables import Problem
from tuning_tables.configs.sm90_moe import GATED_ROWS, SWIZZLED_ROWS, TILED_WIDTHS, Sm90MoeConfig, Tiling, tiling_fault
from tuning_tables.families import Routing

BACKEND = get_backend("sm90_moe")


def prepare(gpu, config, experts, routed, d, order=W13Order.GATE_FIRST, marlin_zero_points=False):
    """The launch, and its operands by name."""
    (count, k, n), (m, top_k) = experts.sizes, routed.topk_ids.shape
    routing = Routing(count, top_k, count if experts.expert_map is None else len(experts.expert_map))
    call = Call.contiguous(
        Problem(experts.op, m, n, k, routing.dims_with(experts.grouping)), half_out=routed.x.dtype == torch.float16
    )._replace(
        stride_a=routed.x.stride(0),
        stride_d=d.stride(0),
        family_args=MoeArgs(
            experts.activation,
            routed.topk_ids.dtype == torch.int64,
            order,
            marlin_zero_points,
            experts.has_padded_swizzle,
        ),
        dependent=True,
    )
    operands = {
        "a": routed.x,
        "w": in_order(experts.w13, order),
        "w2": experts.w2,
        "d": d,
        "expert_map": experts.expert_map,
    }
    operands |= {"topk_ids": routed.topk_ids, "topk_weights": routed.topk_weights}
    operands |= {"scale_w": in_order(experts.w13_scale, order), "scale_w2": experts.w2_scale}
    operands |= {"scale_a": experts.a1_scale, "scale_a2": experts.a2_scale}
    operands |= {"bias_w": experts.w13_bias, "bias_w2": experts.w2_bias}
    if experts.op.is_int4:
        first, second = (
            each.with_marlin_zero_points() if marlin_zero_points else each for each in experts.int4_weights
        )
        operands |= {"zero_points_w": first.zero_points, "zero_points_w2": second.zero_points}
    return BACKEND.prepare(config, call, 0, gpu.limits), operands


def run_layer(gpu, config, experts, routed, seed=0, order=W13Order.GATE_FIRST):
    """The result, checked against float64 and against the fallback. The rows of both x and D have gaps."""
    (m, k), dtype = routed.x.shape, routed.x.dtype
    routed = routed._replace(x=guarded(routed.x, dtype, k + 16, gpu.device)[0])
    d, around = guarded(torch.full((m, k), 12345.0), dtype, k + 8, gpu.device)
    launch, operands = prepare(gpu, config, experts, routed, d, order)
    gpu.run(launch, seed=seed, **operands)
    result = d.clone()
    d.fill_(torch.nan)
    assert around.isnan().all(), "something outside D was written"
    assert_right(result, experts, routed)
    plain = moe_fallback(routed.x, experts, *routed[1:]).float()
    assert torch.equal(result.isnan().any(1), plain.isnan().any(1))
    assert (result - plain).nan_to_num().norm() <= (0.04 if experts.op.is_fp8 else 0.005) * plain.nan_to_num().norm()
    return result


def mxfp4_config(tile_m, *gemms, slices=1, **flags):
    """Each GEMM is given as its tile's rows and its number of consumers."""
    gate_up, down = (Tiling(rows, 128 * slices, tile_m, 3, consumers) for rows, consumers in gemms)
    return Sm90MoeConfig.of(tile_m, gate_up._replace(direct_store=True), down, swap_operands=True, **flags)


def random_config(rng, op, n, k):
    """Far beyond what the search proposes."""

    def tiling(tile_m, swapped, widths):
        for _ in range(200):
            tile_n = rng.choice(widths)
            tile_q, tile_k = tile_m if swapped else tile_n, rng.choice([1, 1, 2, 3]) * 128 // op.element_bytes
            ring = (rng.choice([2, 3, 5]), rng.choice([1, 2, 2, 3, 4]), *(rng.random() < p for p in (0.4, 0.3, 0.6)))
            drawn = Tiling(tile_n, tile_k, max(8, tile_q // rng.choice([1, 1, 2, 4])), *ring)
            if not tiling_fault(drawn, tile_m, swapped, op, H100):
                break
        return drawn

    while True:
        swapped = op.is_weight_only or rng.random() < 0.6
        tile_m = rng.choice([8, 8, 16, 24, 40, 64, 96] if swapped else [64, 128, 192])
        widths = [*[GATED_ROWS] * op.is_moe, (16, 48, 64, 96, 128, 192, 256)]
        flags = {"swap_operands": swapped, "fuse_quantize": rng.random() < 0.5, "fuse_sum": rng.random() < 0.5}
        flags["prefetch_bytes"] = rng.choice([0, 256, 4096])
        widths = [TILED_WIDTHS[1:], TILED_WIDTHS] if op.has_tiled_experts else widths
        tilings = [tiling(tile_m, swapped, SWIZZLED_ROWS if op.has_swizzled_experts else each) for each in widths]
        if op.has_swizzled_experts:
            tilings = [each._replace(direct_store=not at) for at, each in enumerate(tilings)]
        config = Sm90MoeConfig.of(tile_m, *tilings, **flags)
        if not config.illegal_reason(op, H100, n, k):
            return config
