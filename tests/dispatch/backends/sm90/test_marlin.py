"""The Hopper kernel on int4 weights in Marlin's layout. Most tests run both in the emulator and on a GPU."""

from itertools import product

import pytest
import torch

import dispatch
from dispatch import int4
from dispatch.formats.int4.marlin import permute_channels
from dispatch.formats.int4.orders import Int4Orders
from dispatch.formats.int4.packing import grouping_dims
from dispatch.formats.int4.reordering import to_orders
from tests.builders import H100
from tests.dispatch.backends.gemms import Gemm, make_call, relative_error
from tests.dispatch.backends.sm90.test_int4 import (
    BACKEND,
    GROUPINGS,
    PERSISTENT,
    check_exact,
    every_code,
    run,
    tile,
    trapping_waits,  # noqa: F401
)
from tuning_tables import InputError, Op
from tuning_tables.keys import with_dim

OPS = (Op.INT4_MARLIN_BF16, Op.INT4_MARLIN_FP16)
BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize(
    ("dtype", "group_size", "zero_points"),
    [(BF16, 32, False), (BF16, 128, True), (BF16, 256, True), (FP16, 64, True), (FP16, 128, False), (FP16, 256, False)],
)
def test_the_gemm_and_the_dequantise_kernel_give_each_weight_exactly(
    hopper, fresh_dequantizers, dtype, group_size, zero_points
):
    """A group of 256 is a whole channel here, whose scales have another order."""
    weight = every_code(128, 192 if group_size < 128 else 256, dtype, group_size, zero_points)
    assert torch.equal(int4.dequantize_reference(int4.to_marlin(weight)), int4.dequantize_reference(weight))
    check_exact(hopper, int4.to_marlin(weight))


LAYOUTS = {
    "four share K": (tile(16, 64, 512, num_consumer=4, consumers_share_k=True, **PERSISTENT), 13, (32, True)),
    "two bands share K": (tile(8, 128, 512, num_consumer=2, consumers_share_k=True, **PERSISTENT), 9, (128, True)),
    "three consumers": (tile(24, 192, 256, num_consumer=3, **PERSISTENT), 24, (64, False)),
    "prefill": (tile(80, 256, 128, num_consumer=2, **PERSISTENT), 90, (64, True)),
}


@pytest.mark.parametrize(("at", "name"), list(enumerate(LAYOUTS)))
def test_each_layout_is_right_at_the_edges_with_a_bias_and_zero_points_in_either_order(hopper, at, name):
    config, m, grouping = LAYOUTS[name]
    dims = with_dim(grouping_dims(*grouping), "chained", at // 2 or None)
    for seed, (n, k) in enumerate([(64, 64), (320, 704), (128, 640)]):
        orders = Int4Orders(permuted_bias=seed == 1, humming_zero_points=seed == 1)
        gemm = Gemm(
            make_call(OPS[at % 2], m, n, k, dims=dims, pad=16 * seed, bias=bool(seed), orders=orders), hopper.device
        )
        plain, weight = gemm.bias, int4.Int4Weight(gemm.w, gemm.scale_w, gemm.offset_w)
        (_, _, gemm.offset_w), gemm.bias = to_orders(orders, weight, plain)
        run(hopper, config, gemm, seed)
        gemm.bias = plain
        gemm.check(name)


@pytest.mark.parametrize(
    ("op", "config", "m", "grouping"),
    [
        (Op.GATED_INT4_MARLIN_BF16, tile(8, 128, 256, num_consumer=2, consumers_share_k=True), 5, (128, True)),
        (Op.GATED_INT4_MARLIN_FP16, tile(64, 256, 128, num_consumer=2, **PERSISTENT), 70, (32, True)),
    ],
)
def test_the_gated_form_joins_each_gate_with_its_up(hopper, op, config, m, grouping):
    for n, k in [(128, 192), (384, 384)]:
        dims = grouping_dims(*grouping)
        gemm = Gemm(make_call(op.dense, m, n, k, dims=dims, bias=True), hopper.device)
        gemm.a /= 32
        call = make_call(op, m, n, k, dims=dims, bias=True, stride_d=n // 2, orders=Int4Orders(permuted_bias=True))
        out = gemm.a.new_full((m, n // 2), torch.nan)
        tensors = gemm.tensors | {"d": out, "bias": permute_channels(gemm.bias)}
        hopper.run(BACKEND.prepare(config, call, 0, hopper.limits), **tensors)
        gate, up = gemm.reference()[0].chunk(2, 1)
        assert relative_error(out, torch.nn.functional.silu(gate) * up) < torch.finfo(out.dtype).eps / 2


@pytest.mark.parametrize(
    ("op", "config", "n", "why"),
    [
        (OPS[0], tile(8, 48, 128), 64, "multiple of 64 rows"),
        (OPS[0], tile(8, 192, 128, num_consumer=2), 192, "multiple of 64 rows"),
        (OPS[0], tile(8, 64, 128), 80, "N must be a multiple of 64"),
        (Op.GATED_INT4_MARLIN_BF16, tile(8, 128, 128), 192, "multiple of 128"),
    ],
)
def test_a_config_that_would_cut_an_atom_is_refused(op, config, n, why):
    assert why in config.illegal_reason(op, H100, n, 128)


@pytest.mark.parametrize(("m", "op", "grouping"), [(1, OPS[0], (128, False)), (2048, OPS[1], (32, True))])
def test_the_best_estimate_compiles_with_overlapping_wgmmas(m, op, grouping):
    call = make_call(op, m, 4096, 4096, dims=grouping_dims(*grouping))
    binary = BACKEND.build(BACKEND.space(call.problem, H100)[0].config, call, H100)
    assert binary.notes == {"serialized_wgmma": 0}


def test_the_public_calls_take_the_layout_and_refuse_a_malformed_weight():
    plain = int4.quantize(torch.randn(128, 256), 64, zero_points=True)
    weight, x = int4.to_marlin(plain), torch.randn(3, 256).bfloat16()
    layer = dispatch.nn.Int4Linear.from_weight(weight)
    assert (weight.key, layer.op) == (plain.key._replace(op=OPS[0]), OPS[0])
    assert torch.equal(layer(x), dispatch.int4_linear(x, plain))
    assert torch.equal(dispatch.gated_linear(x, weight), dispatch.gated_linear(x, plain))
    assert torch.equal(int4.dequantize(int4.concatenate([weight, weight])), int4.dequantize(plain).repeat(2, 1))
    with pytest.raises(InputError, match="layout"):
        int4.concatenate([weight, plain])
    with pytest.raises(InputError, match=r"int32 \[4, 16\]"):
        dispatch.int4_linear(x, weight._replace(offsets=plain.offsets))
    with pytest.raises(InputError, match="multiples of 64"):
        int4.to_marlin(int4.quantize(torch.randn(48, 256)))


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["real"], indirect=True)
@pytest.mark.parametrize(("op", "grouping"), list(product(OPS, GROUPINGS)))
def test_split_k_and_clusters_are_right_in_every_grouping(hopper, op, grouping):
    """The emulator has no clusters."""
    split = tile(24, 64, 256, num_consumer=2, consumers_share_k=True, splits=3, prefetch_bytes=128)
    shared = tile(128, 128, 128, num_consumer=2, cluster_shape=(2, 1, 1), partitioned_multicast=True, **PERSISTENT)
    for (config, m), k in product([(split, 21), (shared, 300)], [2048, 1216]):
        run(hopper, config, gemm := Gemm(make_call(op, m, 832, k, dims=grouping_dims(*grouping), bias=True)))
        gemm.check(repr(config))
