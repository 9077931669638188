import os
import random
import shutil
import subprocess
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dispatch.backends import get_backend
from dispatch.backends.sm90.params import Params, params_header, write_addresses
from dispatch.backends.sm90.plan import plan
from dispatch.cuda import driver
from dispatch.cuda.structs import Divisor
from dispatch.errors import BuildError, UnsupportedCallError
from tests.builders import H100, sm90
from tests.dispatch.backends.gemms import Gemm, build_all, make_call
from tests.dispatch.backends.sm90.random_configs import random_cases
from tuning_tables import Op, RasterOrder, Schedule, find_table

BACKEND = get_backend("sm90")
MAX_ROWS = [row for name in ("max_llama_405b_fp8", "max_llama_8b_fp8") for row in find_table(name).table.rows]


def quotient(divisor, number):
    return ((number * divisor.multiplier >> 32) + number & 0xFFFFFFFF) >> divisor.shift


def tiles_of(p, cluster):
    """`DenseScheduler::next` of scheduler.cuh, in tiles of whole clusters."""
    for slot in range(cluster, p.slots, p.clusters):
        strip = quotient(p.strip_slots, slot)
        in_strip = slot - strip * p.strip_slots.value
        group = quotient(p.group_slots, in_strip)
        in_group = in_strip - group * p.group_slots.value
        width = p.last_width if group == p.last_group else p.group_width
        line = quotient(width, in_group)
        fast = group * p.group_width.value + in_group - line * width.value
        slow = strip * p.strip_height + (p.strip_height - 1 - line if group & p.snake else line)
        if fast < p.fast_tiles and slow < p.slow_tiles:
            yield (fast, slow) if p.along_m else (slow, fast)


def planned(m, n, resident=132, **fields):
    return plan(sm90(**fields), make_call("fp8_row", m, n, 1024), H100, resident)


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplication_is_exact(value, number):
    for each in (number, 2**31 - 1, value, value - 1):
        assert quotient(Divisor.of(value), each) == each // value


@pytest.mark.parametrize("schedule", Schedule)
@given(
    m=st.integers(1, 3000),
    n=st.integers(1, 300).map(lambda eighths: 8 * eighths),
    resident=st.integers(1, 140),
    cluster=st.sampled_from([(1, 1), (2, 1), (1, 2), (2, 2), (3, 1)]),
    splits=st.sampled_from([None, 2]),
    grid_shape=st.none() | st.tuples(st.integers(1, 140), st.integers(1, 20)),
    raster_order=st.sampled_from([None, *RasterOrder]),
    raster_group=st.integers(0, 9),
)
def test_a_schedule_visits_every_tile_once_for_each_split(schedule, m, n, resident, cluster, **fields):
    p, blocks, _, _ = planned(m, n, resident, schedule=schedule, cluster_shape=(*cluster, 1), **fields)
    size, visits = p.cluster_n * p.cluster_m * p.splits, Counter()
    for block in range(blocks):
        at_m, at_n, split = (
            table >> 4 * (block % size) & 15 for table in (p.coord_m_table, p.coord_n_table, p.split_table)
        )
        origins = (
            (64 * (i * p.cluster_m + at_m), 64 * (j * p.cluster_n + at_n)) for i, j in tiles_of(p, block // size)
        )
        visits.update((i, j, split) for i, j in origins if i < m and j < n)
    assert visits == Counter(
        (i, j, split) for i in range(0, m, 64) for j in range(0, n, 64) for split in range(p.splits)
    )


def test_each_schedule_has_the_order_that_max_gives_it():
    def first_wave(**fields):
        p = planned(64 * 40, 64 * 20, **fields).params
        return [next(tiles_of(p, cluster)) for cluster in range(p.clusters)], p

    assert first_wave(schedule="NONE", grid_shape=(2, 2))[1].clusters == 800
    assert first_wave(schedule="TILE1D", grid_shape=(3, 1))[0] == [(0, 0), (0, 1), (0, 2)]
    assert first_wave(schedule="TILE1D", grid_shape=(3, 1), raster_order="AlongM")[0] == [(0, 0), (1, 0), (2, 0)]
    assert first_wave(schedule="DS_SCHEDULER")[0][14:18] == [(14, 0), (15, 0), (0, 1), (1, 1)]
    wave, p = first_wave(schedule="TILE2D", grid_shape=(3, 2))
    assert wave == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2)]
    assert list(tiles_of(p, 0))[:2] == [(0, 0), (0, 3)]


@given(st.integers(1, 200), st.integers(1, 4), st.sampled_from([128, 1024, 65536]))
def test_a_prefetch_stays_inside_the_weight(sixteenths, splits, prefetch):
    k = 16 * sixteenths + 128 * (splits - 1)
    p = plan(sm90(splits=splits, prefetch_bytes=prefetch), make_call("fp8_row", 5, 200, k), H100, 132).params
    last_start = ((splits - 1) * p.k_tiles_each + min(splits - 1, p.k_tiles_over)) * 128
    assert 0 < p.prefetch_bytes <= k - last_start
    assert p.prefetch_bytes % 16 == 0
    assert p.prefetch_rows <= 200


def test_the_kernel_sees_each_parameter_where_the_host_writes_it(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    types = "#include <cstddef>\nusing u16 = short; using u32 = int; using u64 = long; using i64 = long;"
    checks = [f"offsetof(ParamFields, {name}) == {getattr(Params, name).offset}" for name, _ in Params._fields_]
    source = f"{types} struct Divisor {{ u32 a, b, c; }}; {params_header()} static_assert({' && '.join(checks)});"
    subprocess.run(["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-"], input=source, text=True, check=True)
    write_addresses(params := Params(), 0, 1, 2, 3, 4, 5)
    assert (params.d, params.scale_a, params.scale_w, params.bias, params.w) == (1, 2, 3, 4, 5)


def test_strides_that_tma_cannot_take_are_refused():
    with pytest.raises(UnsupportedCallError, match="16 bytes apart"):
        plan(sm90(), make_call("fp8_row", 4, 64, 128, pad=8), H100, 132)


def test_all_of_maxs_rows_compile():
    jobs = [(row.config, make_call(row.op, 64, 2304, 4096), H100) for row in MAX_ROWS]
    assert build_all(jobs) == [None] * 50


def test_a_kernel_that_spills_is_refused():
    config = sm90(128, 208, "bf16", num_consumer=2, ping_pong=True)
    with pytest.raises(BuildError, match="spills"):
        BACKEND.build(config, make_call("bf16", 64, 256, 256), H100)


def test_launch_time_fields_need_no_new_kernel():
    call, plain = make_call("fp8_row", 64, 256, 256), sm90(direct_store=True)
    other = plain.model_copy(update={"num_pipeline_stages": 7, "cluster_shape": (2, 1, 1), "schedule": Schedule.TILE2D})
    assert BACKEND.build_key(plain, call, H100) == BACKEND.build_key(other, call._replace(op=Op.FP8_TENSOR, m=9), H100)
    assert BACKEND.build_key(plain, call, H100) != BACKEND.build_key(plain, call._replace(op=Op.FP8_ROW_FAST), H100)


@pytest.fixture
def hopper():
    if (limits := driver.gpu(0).limits).arch != 90:
        pytest.skip("needs a Hopper GPU")
    return limits


@pytest.mark.gpu
def test_all_of_maxs_rows_run_as_written(hopper):
    calls = [
        make_call(row.op, row.m or 2500, *((4096, 4096) if row.is_wildcard else (row.n, row.k))) for row in MAX_ROWS
    ]
    build_all([(row.config, call, hopper) for row, call in zip(MAX_ROWS, calls, strict=True)])
    for row, call in zip(MAX_ROWS, calls, strict=True):
        gemm = Gemm(call)
        gemm.run(BACKEND.prepare(row.config, call, 0, hopper))
        gemm.check(str(row))


@pytest.mark.gpu
def test_random_configs_on_random_problems(hopper):
    """TEST_RANDOM_KERNELS makes the run longer or shorter. Each kernel meets 20 problems."""
    cases = random_cases(random.Random(2), int(os.environ.get("TEST_RANDOM_KERNELS", "110")), 20)
    faults = build_all([(config, call, hopper) for config, call in cases])
    assert all("spills" in fault for fault in faults if fault)
    built = [case for case, fault in zip(cases, faults, strict=True) if not fault]
    assert len(built) > 0.9 * len(cases)
    for config, call in built:
        gemm = Gemm(call)
        gemm.run(BACKEND.prepare(config, call, 0, hopper))
        gemm.check(repr(config))
    print(f"{len(built)} cases are right")


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["bf16", "fp8_tensor", "fp8_row", "fp8_row_fast", "fp8_block"])
def test_one_order_of_summation_gives_the_same_bits(hopper, op):
    configs = [
        sm90(8, 48, op, swap_operands=True),
        sm90(64, 32, op, overlap_promotion=True),
        sm90(128, 128, op, num_consumer=2, cluster_shape=(1, 2, 1)),
        sm90(64, 128, op, num_consumer=2, ping_pong=True, schedule="TILE1D"),
    ]
    assert len({config.summation_order() for config in configs}) == 1
    gemm = Gemm(make_call(op, 300, 1040, 2064, bias=op == "fp8_row"))
    build_all([(config, gemm.call, hopper) for config in configs])
    first, *others = (gemm.run(BACKEND.prepare(config, gemm.call, 0, hopper)).clone() for config in configs)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [Op.MXFP8, Op.MXFP4])
def test_every_mx_element_and_scale_is_widened_exactly(hopper, op):
    from dispatch import mx

    gemm = Gemm(make_call(op, 256, 256, 256))
    gemm.a.copy_(torch.eye(256))
    codes = torch.arange(gemm.w.shape[1], device="cuda") * (1 if op is Op.MXFP8 else 3) % 256
    gemm.w.view(torch.uint8).copy_(codes.where((codes % 128 != 127) | (op is Op.MXFP4), 0).expand(256, -1))
    gemm.scale_w.copy_(torch.arange(256, device="cuda").where(torch.arange(256, device="cuda") < 246, 255)[:, None])
    out = gemm.run(BACKEND.prepare(sm90(64, 64, op, swap_operands=True), gemm.call, 0, hopper))
    expected = mx.dequantize_reference(gemm.w, gemm.scale_w)
    torch.testing.assert_close(out.T, expected, rtol=0, atol=2.0**-126, equal_nan=True)
    torch.testing.assert_close(mx.dequantize(gemm.w, gemm.scale_w), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [Op.MXFP8, Op.MXFP4])
@pytest.mark.parametrize(("consumers", "splits"), [(2, None), (2, 3), (4, 2)])
def test_consumers_that_share_k_give_the_whole_sum(hopper, op, consumers, splits):
    fields = {"num_consumer": consumers, "splits": splits, "schedule": "TILE1D", "grid_shape": (2, 1)}
    config = sm90(24, 48, op, swap_operands=True, consumers_share_k=True, block_tile_shape=(24, 48, 512), **fields)
    for m, k in ((1, 1536), (70, 2176)):
        gemm = Gemm(make_call(op, m, 328, k, bias=True))
        gemm.run(BACKEND.prepare(config, gemm.call, 0, hopper))
        gemm.check(config.summary())


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "k_step", "offset"), [(300, 300, 0), (301, 304, 0), (301, 301, 0), (300, 300, 1)])
def test_block_scales_arrive_in_bulk_or_word_by_word(hopper, m, k_step, offset):
    config = sm90(128, 96, num_consumer=2, num_pipeline_stages=3, schedule="TILE1D", grid_shape=(2, 1))
    gemm = Gemm(make_call("fp8_block", m, 584, 1664, scale_strides={"a_k": k_step}), vector_offset=offset)
    gemm.run(BACKEND.prepare(config, gemm.call, 0, hopper))
    gemm.check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile", "fields"),
    [
        ((256, 128), {"num_consumer": 2, "cluster_shape": (2, 1, 1), "num_pipeline_stages": 2}),
        ((192, 128), {"num_consumer": 3, "cluster_shape": (1, 2, 1)}),
        ((128, 128), {"num_consumer": 2, "ping_pong": True, "num_pipeline_stages": 3}),
        ((128, 128), {"num_consumer": 2, "swap_operands": True, "splits": 2}),
    ],
)
def test_large_block_tiles_are_right_for_any_length_of_k(hopper, tile, fields):
    config = sm90(*tile, schedule="TILE1D", grid_shape=(2, 2), **fields)
    for k in (128, 256, 384, 1664)[bool(config.splits) :]:
        gemm = Gemm(make_call("fp8_block", 1100, 904, k))
        gemm.run(BACKEND.prepare(config, gemm.call, 0, hopper))
        gemm.check(f"K = {k}")
