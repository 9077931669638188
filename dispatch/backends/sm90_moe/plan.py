"""Planning an MoE launch, with no GPU: its `MoeParams`, its scratch memory, and each kernel's grid and arguments."""

from typing import NamedTuple

from tuning_tables import DeviceLimits, Problem, Sm90Config
from tuning_tables.configs.sm90_layout import SLICE_BYTES, slice_elements
from tuning_tables.configs.sm90_moe import Sm90MoeConfig, main_loop_op
from tuning_tables.ops import dims_fault
from tuning_tables.weight_formats import SCALE_BLOCK, SCALE_PADDING

from ...cuda import ALIGNMENT
from ...cuda.launcher import ceil_div
from ...cuda.tensor_map import GeneralMapShape, MapShape
from ...errors import UnsupportedCallError
from ...formats.mx.swizzled_shapes import SCALE_LINES, scales_shape, values_shape
from ..call import Call
from ..families.moe import INTERLEAVED_ROWS, W13Order
from ..sm90 import plan as dense
from ..sm90.params import Params, RepackedParams
from .params import MoeParams
from .programs import KernelSpec, kernels

_SCRATCH_ALIGNMENT = 256
_SMALL_BLOCK, _LARGE_BLOCK = 256, 1024
_SMALL_SORT = 2048
"""Up to this many token-expert pairs the routing kernel has small blocks, so that the next kernel fits beside them."""
_MOST_SORTERS = 32
_THREADS_OF_SM = 2048
_MAX_COUNT = 2**30
"""The limit on anything that the kernels count in 32 bits."""


class KernelLaunch(NamedTuple):
    """The grid and the arguments of one kernel."""

    kernel: KernelSpec
    blocks: int
    threads: int
    shared_bytes: int = 0
    params: Params | None = None
    maps: tuple[MapShape | GeneralMapShape, ...] = ()
    """The shapes of a GEMM's TMA tensor maps, for its tokens, its weights, and any group scales and zero points."""


class MoePlan(NamedTuple):
    """All that a call needs apart from its addresses: the shared arguments, scratch size and kernel launches."""

    moe_params: MoeParams
    scratch_bytes: int
    launches: tuple[KernelLaunch, ...]


def plan(config: Sm90MoeConfig, call: Call, limits: DeviceLimits) -> MoePlan:
    """Return the plan for a call. Raise `UnsupportedCallError` if the kernels cannot run it."""
    _check(call)
    op, m, n, k = call.problem
    moe, scratch_bytes = _moe_params(config, call)

    def quantize_threads(rows: int, width: int) -> int:
        """Return how many threads can work at once on quantizing a matrix of this size."""
        return op.is_fp8 * rows * (width // 8 if op.is_blockwise else 32)

    def grid_blocks(threads: int, block: int, taken: int = 0) -> int:
        """Return the blocks of a grid-stride loop: no more than the GPU holds at once beside `taken` others."""
        return min(ceil_div(threads, block), max(1, limits.sm_count * _THREADS_OF_SM // block - taken))

    launches, gemms = [], zip(config.dense_configs(op), config.shared_offsets(op, limits), strict=True)
    for kernel in kernels(config, call, limits):
        if kernel.name == "route":
            block = _SMALL_BLOCK if m * moe.top_k <= _SMALL_SORT or not op.is_moe else _LARGE_BLOCK
            moe.sorters = min(ceil_div(m * moe.top_k, block), _MOST_SORTERS) if op.is_moe else 1
            other_blocks = grid_blocks(max(quantize_threads(m, k), 32 * m * bool(moe.sum_counters)), block, moe.sorters)
            launches.append(KernelLaunch(kernel, moe.sorters + other_blocks, block, 8 * moe.experts))
        elif kernel.name == "quantize":
            blocks = grid_blocks(quantize_threads(moe.max_rows, n), _SMALL_BLOCK)
            launches.append(KernelLaunch(kernel, blocks, _SMALL_BLOCK))
        elif kernel.name == "sum":
            threads = m * ceil_div(k // 8, dict(kernel.macros)["SUM_PIECES"])
            launches.append(KernelLaunch(kernel, ceil_div(threads, _SMALL_BLOCK), _SMALL_BLOCK))
        else:
            base, offsets = next(gemms)
            base = base.model_copy(update={"evict_weights_first": config.evict_weights_first})
            launches.append(_gemm_launch(kernel, base, offsets, call, moe, limits))
    return MoePlan(moe, scratch_bytes, tuple(launches))


def _gemm_launch(
    kernel: KernelSpec, base: Sm90Config, offsets: tuple[int, int], call: Call, moe: MoeParams, limits: DeviceLimits
) -> KernelLaunch:
    """Return the launch of one grouped GEMM. `base` is the dense kernel's config with the same tiles.

    Its pipeline stages are the dense kernel's for one tile of one expert. Its tensor maps cover all rows and experts.
    """
    op, (tile_m, tile_n, tile_k) = main_loop_op(call.op), base.block_tile_shape
    halves = 1 + dict(kernel.macros)["GATED"]
    n, k = (call.k, call.n) if call.op.is_moe and halves == 1 else (call.n, call.k)
    params_type = RepackedParams if call.op.is_weight_only else Params
    params = dense.plan(base, Call.contiguous(Problem(op, tile_m, n, k)), limits, 1, params_type).params
    params.staging_offset, shared_bytes = offsets
    rows = moe.experts * halves * n

    def matrix(count: int, stride: int, box_rows: int) -> MapShape:
        return MapShape(count, k, stride, op.element_bytes, box_rows, SLICE_BYTES // op.element_bytes)

    tokens = matrix(moe.max_rows, k, tile_m) if call.op.is_moe else matrix(call.m, call.stride_a, tile_m)
    maps: tuple[MapShape | GeneralMapShape, ...]
    if call.op.has_swizzled_experts:
        params.q_offset = base.layout(op).q_offset  # unlike in int4, each slice has its tokens after its weights
        maps = (tokens, *_swizzled_maps(moe.experts, halves * n, k, tile_n, call.family_args.padded_swizzle))
    elif call.op.has_tiled_experts:
        maps = (tokens, *_tiled_maps(call.problem, halves * n, k, tile_n // halves, tile_k))
    else:
        is_interleaved = dict(kernel.macros)["W13_ORDER"] == W13Order.INTERLEAVED
        box_rows = min(tile_n // halves, INTERLEAVED_ROWS) if is_interleaved else tile_n // halves
        maps = (tokens, matrix(rows, k if call.op.is_moe else call.stride_w, box_rows))
    slots = moe.max_tiles * ceil_div(n, tile_n // halves)
    if max(slots, rows) > _MAX_COUNT:
        raise UnsupportedCallError("there are too many tiles or rows of weights")
    blocks, threads = min(slots, limits.sm_count), 128 * (base.num_consumer + 1)
    return KernelLaunch(kernel, blocks, threads, shared_bytes, params, maps)


def _swizzled_maps(experts: int, rows: int, k: int, tile_n: int, padded: bool) -> tuple[MapShape, ...]:
    """Return the tensor maps' shapes for the elements and the scales of MXFP4 experts that are each [rows, k]."""
    (lines, width), (stored_lines, stride) = values_shape(rows, k), values_shape(rows, k, padded=padded)
    scale_lines, scale_width = scales_shape(rows, k)
    return (
        MapShape((experts - 1) * stored_lines + lines, width, stride, 1, values_shape(tile_n, k)[0], SLICE_BYTES),
        MapShape(experts * scale_lines, scale_width, scale_width, 1, SCALE_LINES, SLICE_BYTES),
    )


def _tiled_maps(problem: Problem, rows: int, k: int, width: int, tile_k: int) -> list[GeneralMapShape]:
    """Return the tensor maps' shapes for the codes, scales and any zero points of experts [rows, k] in Marlin's tiles.

    Each is a matrix whose lines run along the rows. A box covers `width` rows and `tile_k` of K.
    """
    groups, depth = problem.weight_format.groups, problem.routing.experts * k
    assert groups

    def lines(k_in_line: int, element_bytes: int, rows_in_element: int = 1) -> GeneralMapShape:
        length, box = rows // rows_in_element, (width // rows_in_element, tile_k // k_in_line)
        return GeneralMapShape((length, depth // k_in_line), (length,), element_bytes, box)

    return [
        lines(16, 8),
        lines(groups.size, groups.scale.bits // 8),
        *[lines(groups.size, 1, 2)] * bool(groups.zero_point),
    ]


def _moe_params(config: Sm90MoeConfig, call: Call) -> tuple[MoeParams, int]:
    """Return a call's `MoeParams` without addresses, and the bytes of scratch memory that suffice for any routing."""
    op, m, n, k = call.problem
    routing, tile_m = call.problem.routing, config.tile_m
    pairs = m * routing.top_k
    used = min(routing.experts, pairs)
    # Each expert's rows start on a multiple of 4, and the last tile may be loaded past the last row.
    rows = ceil_div(pairs + (SCALE_PADDING - 1) * used + tile_m, SCALE_PADDING) * SCALE_PADDING
    tiles = (pairs + used * (tile_m - 1)) // tile_m
    blocks_n, blocks_k = (size // SCALE_BLOCK if op.is_blockwise else 1 for size in (n, k))
    if max(rows * blocks_n, m * k // 8) > _MAX_COUNT:
        raise UnsupportedCallError("there are too many tokens")
    in_tile = config.quantizes_in_tile(op)
    gated_counters = tiles * blocks_n * (op.is_fp8 and config.fuse_quantize and not in_tile)
    sum_counters = ceil_div(k, config.tile_n[-1]) * (op.is_moe and config.fuse_sum)
    sizes = {"runs": 16 * tiles}
    if op.is_moe:
        sizes |= {"row_tokens": 4 * rows, "pair_rows": 4 * pairs, "h": 2 * rows * n * (not in_tile), "y": 2 * rows * k}
        sizes |= {"gated_counts": 4 * gated_counters, "sum_counts": 4 * m * sum_counters}
    if op.is_fp8:
        sizes |= {"x8": m * k, "x_scales": 4 * m * blocks_k, "h8": rows * n, "h_scales": 4 * rows * blocks_n}
    starts, end = {}, _SCRATCH_ALIGNMENT
    for name, size in sizes.items():
        starts[f"{name}_at"], end = end, end + ceil_div(size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
    problem = {
        "m": m,
        "n": n,
        "k": k,
        "stride_x": call.stride_a,
        "stride_d": call.stride_d,
        "by_channel": op.is_rowwise,
        "id_words": 1 + call.family_args.wide_ids,
    }
    counts = {"max_rows": rows, "max_tiles": tiles, "gated_counters": gated_counters, "sum_counters": sum_counters}
    slice_bytes = op.weight_bytes(slice_elements(main_loop_op(op)))
    counts["prefetch_slices"] = min(config.prefetch_bytes, op.weight_bytes(k)) // slice_bytes
    return MoeParams(**starts, **problem, **routing._asdict(), tile_m=tile_m, **counts), end


def _check(call: Call) -> None:
    if fault := dims_fault(call.op, call.dims):
        raise UnsupportedCallError(fault)
    if any(
        2 * stride % ALIGNMENT or not 0 < stride < _MAX_COUNT
        for stride in (call.stride_a, call.stride_w, call.stride_d)
    ):
        raise UnsupportedCallError(f"rows must be a positive multiple of {ALIGNMENT} bytes apart")
    if call.op.is_moe and call.stride_w != call.k:
        raise UnsupportedCallError("the experts' weights must be contiguous")
    if call.op.is_mx and call.half_out:
        raise UnsupportedCallError("MXFP4 experts take bf16 tokens")
    if call.op.has_swizzled_experts and call.family_args.w13_order:
        raise UnsupportedCallError("swizzled experts have the gate's and up's rows in turn")
    if call.op.has_tiled_experts and call.family_args.w13_order:
        raise UnsupportedCallError("experts in Marlin's tiles have the gate's rows first")
    if call.family_args.w13_order is W13Order.INTERLEAVED and (call.op.is_fp8 or call.n % INTERLEAVED_ROWS):
        raise UnsupportedCallError(f"interleaved gate and up rows must be 16-bit, in groups of {INTERLEAVED_ROWS}")
