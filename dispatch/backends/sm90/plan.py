"""Planning one launch of the Hopper GEMM, with no GPU: its `Params`, its grid and its tensor maps."""

from typing import Any, NamedTuple

from tuning_tables import DeviceLimits, Sm90Config
from tuning_tables.configs.sm90_layout import SLICE_BYTES, STORE_BOX

from ...cuda import ALIGNMENT
from ...cuda.launcher import ceil_div
from ...cuda.structs import Divisor
from ...cuda.tensor_map import MapShape
from ...errors import UnsupportedCallError
from ..call import Call
from .params import Params, ParamsType
from .repacked_plan import plan_loads
from .schedule import walk

# What `createpolicy.fractional.L2::evict_normal` and `evict_first` give for a fraction of 1.
_EVICT_NORMAL = 0x1000000000000000
_EVICT_FIRST = 0x12F0000000000000
_MAX_EXTENT = 2**31 - 2**16
"""The largest dimension. Tile origins and K offsets are 32-bit, and may pass the edge by a cluster's width."""
_DIVISORS = [name for name, field, *_ in Params._fields_ if field is Divisor]


class Plan(NamedTuple):
    """Everything about one launch except the operands' addresses."""

    params: Params
    blocks: int
    shared_bytes: int
    maps: tuple[Any, ...]
    """The `MapShape`s of A, W and D. A repacked weight adds its scales and offsets, and uses `GeneralMapShape`s."""


def plan(
    config: Sm90Config, call: Call, limits: DeviceLimits, resident_clusters: int, params_type: ParamsType = Params
) -> Plan:
    """Plan a call, or raise UnsupportedCallError.

    For a gated op, the kernel's `n` and `tile_n` count the output's columns, each of which has two weight rows.
    """
    _check(call)
    layout = config.layout(call.op)
    offsets = layout.offsets(limits.shared_bytes)
    tile_m, tile_n, tile_k = config.block_tile_shape
    cluster_n, cluster_m, _ = config.cluster_shape
    share_a = tile_m // cluster_n if config.partitioned_multicast else tile_m
    share_w = tile_n // cluster_m if config.partitioned_multicast else tile_n
    n, out_n = call.n >> layout.gated, tile_n >> layout.gated
    share_w = out_n if layout.gated else share_w
    # TMA is slow to fill rows past the edge with zeros, and nothing reads what they would give.
    box_rows_a = min(tile_m, call.m) if share_a == tile_m else share_a
    rows_a = box_rows_a if share_a == tile_m else tile_m
    step_n = layout.scale_span or 8
    maps: tuple[Any, ...] = _maps(call, n, box_rows_a, share_w)
    loader_fields = {"stride_w_bytes": call.op.weight_bytes(call.stride_w), "q_offset": layout.q_offset}
    slice_bytes_w = tile_n * SLICE_BYTES
    if layout.repacked:
        loads = plan_loads(layout, call, box_rows_a, is_partitioned=share_a != tile_m)
        loader_fields, slice_bytes_w, (map_a, map_w, *of_groups) = loads
        maps = (map_a, map_w, maps[2], *of_groups)
    k_tiles = ceil_div(call.k, tile_k)
    tiles = walk(config, call.m, call.n, resident_clusters)
    if tiles.slots * config.cluster_blocks >= 2**30:
        raise UnsupportedCallError("the output has too many tiles")
    first_wave = min(tiles.clusters, resident_clusters)
    columns = ceil_div(first_wave, tiles.group_width) if tiles.along_m else min(first_wave, tiles.group_width)
    shortest_split = call.op.weight_bytes(call.k - (k_tiles - k_tiles // layout.splits) * tile_k)
    prefetch_bytes = min(config.prefetch_bytes, shortest_split)
    prefetch_rows = min(n, columns * cluster_n * out_n) if prefetch_bytes else 0
    ranks = range(config.cluster_blocks)
    numbers = tiles._asdict()
    params = params_type(
        stride_d=call.stride_d,
        policy_a=_EVICT_NORMAL,
        policy_w=_EVICT_FIRST if config.evict_weights_first else _EVICT_NORMAL,
        m=call.m,
        n=n,
        k_bytes=call.op.weight_bytes(call.k),
        tile_m=tile_m,
        tile_n=out_n,
        last_m=max(0, call.m - tile_m),
        last_n=ceil_div(max(0, n - out_n), step_n) * step_n,
        scale_a_step=call.scale_strides.a,
        scale_w_step=call.scale_strides.w,
        scale_a_k_step=call.scale_strides.a_k,
        scale_w_k_step=call.scale_strides.w_k,
        stages=layout.stages,
        slice_stride=layout.stage_bytes // layout.slices,
        expected_bytes=(rows_a * layout.widening * SLICE_BYTES + slice_bytes_w) * layout.slices,
        staging_offset=offsets.staging,
        factors_offset=offsets.factors,
        block_scales_offset=offsets.block_scales,
        barriers_offset=offsets.barriers,
        skipped_stages=k_tiles % layout.stages,
        skipped_parity=k_tiles // layout.stages % 2,
        cluster_n=cluster_n,
        cluster_m=cluster_m,
        splits=layout.splits,
        coord_n_table=sum(rank % cluster_n << 4 * rank for rank in ranks),
        coord_m_table=sum(rank // cluster_n % cluster_m << 4 * rank for rank in ranks),
        split_table=sum(rank // (cluster_n * cluster_m) << 4 * rank for rank in ranks),
        column_mask=sum(1 << place * cluster_n for place in range(cluster_m)),
        share_a=share_a,
        share_w=share_w,
        k_tiles_each=k_tiles // layout.splits,
        k_tiles_over=k_tiles % layout.splits,
        prefetch_rows_each=ceil_div(prefetch_rows, first_wave * config.cluster_blocks),
        prefetch_rows=prefetch_rows,
        prefetch_bytes=prefetch_bytes,
        **{name: Divisor.of(numbers.pop(name)) for name in _DIVISORS},
        **numbers,
        **loader_fields,
    )
    return Plan(params, tiles.clusters * config.cluster_blocks, offsets.end, maps)


def _maps(call: Call, width: int, box_rows_a: int, box_rows_w: int) -> tuple[MapShape, MapShape, MapShape]:
    """Return the tensor maps' shapes for an output `width` wide. Elements of less than a byte are moved as bytes."""
    op = call.op
    size_a, size_w, size_d = op.element_bytes, max(1, op.weight_bytes(1)), op.output_bytes
    columns_w, stride_w = (op.weight_bytes(count) // size_w for count in (call.k, call.stride_w))
    return (
        MapShape(call.m, call.k, call.stride_a, size_a, box_rows_a, SLICE_BYTES // size_a),
        MapShape(call.n, columns_w, stride_w, size_w, box_rows_w, SLICE_BYTES // size_w),
        MapShape(call.m, width, call.stride_d, size_d, STORE_BOX, STORE_BOX),
    )


def _check(call: Call) -> None:
    size = call.op.element_bytes
    strides = (call.stride_a * size, call.op.weight_bytes(call.stride_w), call.stride_d * 2)
    if any(stride % ALIGNMENT or not 0 < stride < 2**40 for stride in strides):
        raise UnsupportedCallError(f"rows must be a positive multiple of {ALIGNMENT} bytes apart")
    if (groups := call.op.weight_format.groups) and not call.op.weight_format.repacked:
        if 128 * groups.bits != 32 * groups.size:
            raise UnsupportedCallError("the kernel reads one 32-bit word of scales for each 128 weights")
        if call.scale_strides.w % 4:
            raise UnsupportedCallError("rows of scales must be a multiple of 4 bytes apart")
    if max(call.m, call.n, call.k * size) > _MAX_EXTENT:
        raise UnsupportedCallError("a dimension is too large")
