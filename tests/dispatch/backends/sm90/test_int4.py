"""The weight-only main loop on int4 weights. Most tests run both in the emulator and on a GPU."""

import random
from itertools import product

import pytest
import torch

from dispatch import int4
from dispatch.backends import get_backend
from dispatch.backends.sm90.estimate import resident_blocks
from dispatch.backends.sm90.plan import plan
from dispatch.errors import UnsupportedCallError
from dispatch.formats.int4.packing import OPS_BY_DTYPE, grouping_dims
from dispatch.formats.int4.quantize import dequantize_launch
from tests.builders import H100, sm90
from tests.dispatch.backends.gemms import Gemm, build_all, make_call
from tests.dispatch.backends.sm90.random_configs import random_kernel, random_use
from tuning_tables import Op
from tuning_tables.keys import CHAINED, with_dim

BACKEND = get_backend("sm90")
GROUPINGS = list(product((32, 64, 128), (False, True)))
each_dtype = pytest.mark.parametrize("dtype", OPS_BY_DTYPE, ids=str)
each_grouping = pytest.mark.parametrize(("group_size", "zero_points"), [*GROUPINGS, (256, True), (512, False)])


@pytest.fixture(autouse=True)
def trapping_waits(private_home, monkeypatch, request):
    """The emulator finds a deadlock by itself."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("TUNER_TRAP_WAITS", "1")


def tile(m, n, k, **fields):
    return sm90(m, n, Op.INT4_BF16, swap_operands=True, block_tile_shape=(m, n, k), **fields)


def run(gpu, config, gemm, seed=0):
    gemm.clear()
    gpu.run(BACKEND.prepare(config, gemm.call, 0, gpu.limits), seed=seed, **gemm.tensors)
    return gemm.d


def every_code(n, k, dtype, group_size, zero_points):
    """A random weight in which every code meets every zero point. Its scales have both signs, and span their range."""
    generator, shape = torch.Generator().manual_seed(0), (n, -(-k // group_size))
    least, most = (-24, 11) if dtype == torch.float16 else (-94, 26)
    scales = torch.linspace(least, most, shape[0] * shape[1]).exp2().view(shape)
    scales *= torch.randint(2, shape, generator=generator) * 2 - 1
    scales[1::5, 0] = 0
    zeros = torch.arange(scales.numel()).view(shape[::-1]).T * 7 % 16 if zero_points else None
    codes = torch.rand(n, k // 16, 16, generator=generator).argsort().flatten(1)
    return int4.pack(codes, scales, zeros, group_size=group_size, dtype=dtype)


@each_dtype
@each_grouping
def test_the_gemm_and_the_dequantise_kernel_give_each_weight_exactly(
    hopper, fresh_dequantizers, dtype, group_size, zero_points
):
    check_exact(hopper, every_code(48, 192 if group_size < 128 else 512, dtype, group_size, zero_points))


def check_exact(hopper, weight):
    weight, n, k, dtype = weight.to(hopper.device), weight.n, weight.k, weight.dtype
    call = make_call(weight.op, k, n, k, dims=weight.key.dims, group_size=weight.group_size)
    gemm = Gemm(call, hopper.device)
    gemm.a.copy_(torch.eye(k))
    gemm.w, gemm.scale_w, gemm.offset_w = weight
    expected = int4.dequantize_reference(weight)
    assert torch.equal(run(hopper, tile(32, 64, 384), gemm).T, expected)

    launch, out = dequantize_launch(weight, dtype, 0), torch.full_like(expected, torch.nan)

    def dequantise(stream, codes, scales, out, offsets=0):
        launch(stream, codes, scales, offsets, out)

    hopper.run(dequantise, **weight._asdict(), out=out)
    assert torch.equal(out, expected)


PERSISTENT = {"schedule": "TILE1D", "num_pipeline_stages": 3, "prefetch_bytes": 256}
LAYOUTS = {
    "padding rows": (tile(8, 48, 256, **PERSISTENT), 1),
    "four share K": (tile(16, 32, 512, num_consumer=4, consumers_share_k=True, **PERSISTENT), 13),
    "two bands share K": (tile(8, 112, 512, num_consumer=2, consumers_share_k=True, **PERSISTENT), 9),
    "four consumers": (tile(24, 224, 256, num_consumer=4, **PERSISTENT), 24),
    "two wgmmas wide": (tile(32, 64, 384, mma_shape=(64, 16, 16), **PERSISTENT), 40),
    "ping-pong": (tile(16, 64, 128, num_consumer=2, ping_pong=True, **PERSISTENT), 16),
    "prefill": (tile(64, 256, 128, num_consumer=2, **PERSISTENT), 70),
}


@pytest.mark.parametrize(("at", "name"), list(enumerate(LAYOUTS)))
def test_each_layout_is_right_at_the_edges_of_n_and_k(hopper, at, name):
    (config, m), op = LAYOUTS[name], list(OPS_BY_DTYPE.values())[at % 2]
    dims = with_dim(grouping_dims(*GROUPINGS[at * 5 % 6]), "chained", at // 2 % 2 or None)
    for seed, (n, k) in enumerate([(16, 64), (272, 1216), (80, 640)]):
        gemm = Gemm(make_call(op, m, n, k, dims=dims, pad=16 * seed, bias=bool(seed)), hopper.device)
        run(hopper, config, gemm, seed)
        gemm.check(name)


def test_early_weight_loads_leave_the_tokens_until_the_gemm_before_has_stored_them(hopper):
    config = tile(8, 64, 128, **PERSISTENT)
    first, second = (Gemm(make_call(Op.INT4_BF16, 5, 256, 256, dims=(CHAINED,)), hopper.device, at) for at in (0, 1))
    launch, second.a = BACKEND.prepare(config, first.call, 0, hopper.limits), first.d

    def both(stream, **_):
        launch(stream, **first.addresses), launch(stream, **second.addresses)

    for seed in range(3):
        first.clear(), second.clear()
        hopper.run(both, seed=seed, **first.tensors, w2=second.w, scale_w2=second.scale_w, d2=second.d)
        first.check(), second.check()


@pytest.mark.parametrize("op", [Op.MXFP4, Op.MXFP8])
def test_the_same_main_loop_reads_weights_that_are_stored_in_rows(hopper, op):
    config = sm90(
        16, 48, op, swap_operands=True, num_consumer=2, consumers_share_k=True, block_tile_shape=(16, 48, 512)
    )
    gemm = Gemm(make_call(op, 13, 104, 1152, bias=True), hopper.device)
    run(hopper, config, gemm)
    gemm.check()


@pytest.mark.parametrize(
    ("config", "n", "k", "why"),
    [
        (tile(8, 56, 128), 64, 128, "multiple of 16 for a repacked weight"),
        (tile(8, 64, 192), 64, 384, "K must be a multiple of 128"),
        (tile(8, 64, 1152, num_pipeline_stages=2), 64, 2048, "at most 1024"),
        (tile(8, 64, 128, cluster_shape=(1, 2, 1)), 64, 128, "share only tokens"),
        (tile(8, 64, 128), 72, 128, "N must be a multiple of 16"),
        (tile(8, 64, 128), 64, 160, "K must be a multiple of 64"),
    ],
)
def test_a_config_that_would_cut_an_atom_is_refused(config, n, k, why):
    assert why in config.illegal_reason(Op.INT4_BF16, H100, n, k)


@pytest.mark.parametrize(("dims", "group_size"), [((), 0), ((), 64), ((), 512), ((("group_size", 64),), 128)])
def test_groups_that_the_kernel_was_not_built_for_are_refused(dims, group_size):
    with pytest.raises(UnsupportedCallError, match="cannot run groups"):
        plan(tile(8, 64, 128), make_call(Op.INT4_BF16, 8, 64, 768, dims=dims, group_size=group_size), H100, 132)


@pytest.mark.parametrize(("m", "op", "grouping"), [(1, "int4_bf16", (128, False)), (2048, "int4_fp16", (32, True))])
def test_the_best_estimate_compiles_with_overlapping_wgmmas(m, op, grouping):
    call = make_call(op, m, 4096, 4096, dims=grouping_dims(*grouping))
    binary = BACKEND.build(BACKEND.space(call.problem, H100)[0].config, call, H100)
    assert binary.notes == {"serialized_wgmma": 0}


@pytest.mark.parametrize("tile_shape", [(128, 256, 128), (256, 128, 128)])
def test_a_prefill_tile_of_the_full_size_is_searched_with_multicast_and_does_not_spill(tile_shape):
    call = make_call(Op.INT4_BF16, 4096, 4096, 4096)
    configs = [each.config for each in BACKEND.space(call.problem, H100) if each.config.block_tile_shape == tile_shape]
    assert {config.cluster_shape for config in configs} == {(1, 1, 1), (2, 1, 1)}
    assert set(build_all([(config, call, H100) for config in configs])) == {None}


@pytest.mark.parametrize(("tile_k", "blocks"), [(256, 2), (512, 1)])
def test_the_estimate_counts_the_blocks_that_an_sm_has_registers_for(tile_k, blocks):
    config = tile(16, 48, tile_k, num_consumer=2, consumers_share_k=True, num_pipeline_stages=3, splits=2)
    layout, binary = config.layout(Op.INT4_BF16), BACKEND.build(config, make_call(Op.INT4_BF16, 16, 6144, 4096), H100)
    assert resident_blocks(layout, H100) == 65536 // (layout.threads * binary.registers) == blocks


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["real"], indirect=True)
def test_split_k_and_clusters_are_right_in_every_grouping(hopper):
    """The emulator has no clusters."""
    rng, cases = random.Random(0), []
    for op, grouping in product(OPS_BY_DTYPE.values(), GROUPINGS * 2):
        kernel, dims = random_kernel(rng, op), with_dim(grouping_dims(*grouping), "chained", rng.choice([1, None]))
        cases += [random_use(rng, kernel, op, False, dims) for _ in range(5)]
    faults = build_all([(config, call, hopper.limits) for config, call in cases])
    assert all("spills" in fault for fault in faults if fault)
    built = [case for case, fault in zip(cases, faults, strict=True) if not fault]
    assert len(built) > 0.7 * len(cases)
    for config, call in built:
        run(hopper, config, gemm := Gemm(call))
        gemm.check(repr(config))
