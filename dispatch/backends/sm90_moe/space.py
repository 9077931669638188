"""The configs that the search may propose. For each tile size along M, the two GEMMs' best tilings are paired."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import product

from tuning_tables import DeviceLimits, Op, Problem
from tuning_tables.configs.sm90_layout import SLICE_BYTES, slice_elements
from tuning_tables.configs.sm90_moe import (
    GATED_ROWS,
    SWIZZLED_ROWS,
    TILED_WIDTHS,
    Sm90MoeConfig,
    Tiling,
    main_loop_op,
    staging_offsets,
    tiling_fault,
    tiling_layout,
)
from tuning_tables.ops import dims_fault

from ..base import Candidate
from .estimate import gemm_us, launch_us

_TOKEN_TILES = (
    *((size, True) for size in (8, 16, 32, 48, 64, 96, 128, 192)),
    *((size, False) for size in (64, 128, 192)),
)
"""The tile sizes along M, each with whether the operands are swapped."""
_TILINGS_KEPT, _KEPT_FOR_EACH_TILE = 8, 80
_WEIGHT_ONLY_KEPT = 12
_MOST_STAGES = 12
_SHARES_SM_UP_TO = 16
_MAX_SLOWDOWN = 1.5
_FUSED_SUM_UP_TO, _FUSED_QUANTIZE_UP_TO = 64, 1024
"""The most token-expert pairs to fuse at. With more, a separate kernel costs less than counters in every tile."""
_PREFETCHED_BYTES, _PREFETCHED_UP_TO = 65536, 512
"""The weight bytes that each block prefetches, and the most token-expert pairs to do so at. More delays routing."""


@lru_cache(512)
def candidates(problem: Problem, limits: DeviceLimits) -> Sequence[Candidate]:
    """Return the legal configs for a problem that are worth timing, the best estimate first."""
    op, m, n, k = problem
    if op not in Sm90MoeConfig.ops or limits.arch != 90 or dims_fault(op, problem.dims):
        return ()
    sizes = [(size, swapped) for size, swapped in _TOKEN_TILES if size < 2 * m + 8]

    def by_estimate(each: Candidate) -> float:
        return each.estimate_us

    def fastest(size: tuple[int, bool]) -> list[Candidate]:
        configs = dict.fromkeys(_configs(*size, problem, limits))
        kept = _WEIGHT_ONLY_KEPT**2 if op.is_weight_only else _KEPT_FOR_EACH_TILE
        return sorted((assess(each, problem, limits) for each in configs), key=by_estimate)[:kept]

    found = sorted((each for size in sizes for each in fastest(size)), key=by_estimate)
    fast_enough = (each for each in found if each.estimate_us < _MAX_SLOWDOWN * found[0].estimate_us)
    return [each for each in fast_enough if not each.config.illegal_reason(op, limits, n, k)]


def assess(config: Sm90MoeConfig, problem: Problem, limits: DeviceLimits) -> Candidate:
    """Return a config with its estimated time, and the settings that the search varies."""
    axes = {"tile_m": config.tile_m, "swapped": config.swap_operands, "evict_first": config.evict_weights_first}
    axes |= {"fuse_quantize": config.fuse_quantize, "fuse_sum": config.fuse_sum}
    for label, tiling in zip(("first", "second"), config.tilings, strict=False):
        axes |= {f"{label}_{name}": value for name, value in tiling._asdict().items() if name != "mma_n"}
    return Candidate(config, launch_us(config, problem, limits), axes)


def _configs(tile_m: int, swapped: bool, problem: Problem, limits: DeviceLimits) -> Iterator[Sm90MoeConfig]:
    op, m, n, k = problem

    def best(gated: bool) -> list[Tiling]:
        """Return the few tilings with the best estimates, no two of them of one shape."""

        def by_estimate(each: Tiling) -> float:
            return gemm_us(each, gated, False, tile_m, swapped, problem, limits)

        if op.is_weight_only:  # these have so few shapes that their stages can be searched too
            legal = _weight_only_tilings(tile_m, swapped, gated, op, limits)
            fitting = [each for each in legal if op.has_swizzled_experts or (k if gated else n) % each.tile_k == 0]
            return sorted(fitting, key=by_estimate)[:_WEIGHT_ONLY_KEPT]
        legal = _tilings(tile_m, swapped, op, limits)
        fitting = [each for each in legal if not gated or (each.tile_n in GATED_ROWS and n % (each.tile_n // 2) == 0)]
        fitting.sort(key=by_estimate)
        kinds: dict[object, Tiling] = {}
        for each in fitting:
            kinds.setdefault(each._replace(tile_k=0, mma_n=0, num_pipeline_stages=0), each)
        return [*kinds.values()][:_TILINGS_KEPT]

    pairs = problem.routing.rows(m)
    quantizing = {False, op.is_blockwise and pairs <= _FUSED_QUANTIZE_UP_TO}
    summing = {False, op.is_moe and pairs <= _FUSED_SUM_UP_TO}
    read_once = pairs / problem.routing.used_experts(m) <= tile_m / 2
    prefetches = op.is_moe and read_once and pairs <= _PREFETCHED_UP_TO
    pairings = product(*map(best, (True, False) if op.is_moe else (False,)))
    for tilings, fuse_quantize, fuse_sum in product(pairings, quantizing, summing):
        flags = {"swap_operands": swapped, "fuse_sum": fuse_sum, "evict_weights_first": read_once}
        prefetch_bytes = prefetches * _PREFETCHED_BYTES // tilings[0].tile_n
        config = Sm90MoeConfig.of(tile_m, *tilings, **flags, prefetch_bytes=prefetch_bytes)
        yield config.model_copy(update={"fuse_quantize": fuse_quantize and not config.quantizes_in_tile(op)})


@cache
def _tilings(tile_m: int, swapped: bool, op: Op, limits: DeviceLimits) -> list[Tiling]:
    """Return every legal tiling of one GEMM for this tile size along M."""
    found = []
    widths = GATED_ROWS if swapped else (128, 192, 256)
    consumer_layouts = ((1, False), (2, False), (2, True), *[(3, False)] * (tile_m == 192 and not swapped))
    for tile_n, (consumers, ping_pong), slices, overlap, direct in product(
        widths, consumer_layouts, (1, 2, 4), {False, op.promotes}, {False, not swapped}
    ):
        tile_q = tile_m if swapped else tile_n
        widest = 256 if not op.promotes else 64 if overlap else 128
        mma_n = next(each for each in range(min(widest, tile_q), 0, -8) if tile_q % each == 0)
        tiling = Tiling(
            tile_n, slices * SLICE_BYTES // op.element_bytes, mma_n, 2, consumers, ping_pong, overlap, direct
        )
        if not (op.promotes and ping_pong and direct and tile_m * tile_n >= 128 * 128 and slices > 1):  # would spill
            found.append(_with_stages(tiling, tile_m, swapped, op, limits, limits.shared_bytes))
    return [each for each in found if each]


@cache
def _weight_only_tilings(tile_m: int, swapped: bool, gated: bool, op: Op, limits: DeviceLimits) -> list[Tiling]:
    """Return the legal tilings of an MXFP4 or int4 GEMM. For few tokens, some leave room for the other's block."""
    half = (limits.shared_bytes - 1024) // 2  # CUDA keeps 1 KiB for each block
    rooms = (limits.shared_bytes, *[half] * (tile_m <= _SHARES_SM_UP_TO))
    rows, step = SWIZZLED_ROWS if op.has_swizzled_experts else TILED_WIDTHS[gated:], slice_elements(main_loop_op(op))
    tilings = (
        Tiling(tile_n, slices * step, tile_m, 2, tile_n // 64 // bands, direct_store=gated and op.has_swizzled_experts)
        for tile_n, bands, slices in product(rows, (1, 2), (1, 2, 4))
        if tile_n % (64 * bands) == 0
    )
    found = (_with_stages(each, tile_m, swapped, op, limits, room) for each, room in product(tilings, rooms))
    return [each for each in dict.fromkeys(found) if each]


def _with_stages(tiling: Tiling, tile_m: int, swapped: bool, op: Op, limits: DeviceLimits, room: int) -> Tiling | None:
    """Return the tiling with as many pipeline stages as fit in `room` bytes, or None if fewer than three do."""
    if tiling_fault(tiling, tile_m, swapped, op, limits):
        return None
    layout = tiling_layout(tiling, tile_m, swapped, op)
    depths = range(_MOST_STAGES, 2, -1)
    fitting = (
        each for each in depths if staging_offsets(layout._replace(stages=each), tiling.direct_store, room)[1] <= room
    )
    return next((tiling._replace(num_pipeline_stages=each) for each in fitting), None)
