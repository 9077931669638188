"""The configs that the search may propose. For each tile of tokens, the two products' best tilings are paired."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import product

from tuning_tables import DeviceLimits, Op, Problem
from tuning_tables.configs.sm90_layout import SLICE_BYTES
from tuning_tables.configs.sm90_moe import GATED_ROWS, Sm90MoeConfig, Tiling, dense_twin, staging_offsets, tiling_fault
from tuning_tables.ops import routing_fault

from ..base import SPACE_SIZE, Candidate
from .estimate import launch_us, product_us

_TOKEN_TILES = (
    *((size, True) for size in (8, 16, 32, 48, 64, 96, 128, 192)),
    *((size, False) for size in (64, 128, 192)),
)
"""Each with whether the operands are swapped."""
_TILINGS_KEPT = 5
_MOST_STAGES = 12
_HOPELESS = 1.5
_FUSED_UP_TO = 1024
"""Pairs of a token and an expert. With more, a launch of its own costs less than counting in every tile."""


@lru_cache(512)
def candidates(problem: Problem, limits: DeviceLimits) -> Sequence[Candidate]:
    op, m, n, k = problem
    if op not in Sm90MoeConfig.ops or limits.arch != 90 or routing_fault(op, problem.dims):
        return ()
    sizes = [(size, swapped) for size, swapped in _TOKEN_TILES if size < 2 * m + 8]
    configs = dict.fromkeys(config for size in sizes for config in _configs(*size, problem, limits))
    found = sorted((assess(each, problem, limits) for each in configs), key=lambda each: each.estimate_us)
    hopeful = (each for each in found if each.estimate_us < _HOPELESS * found[0].estimate_us)
    return [each for each in hopeful if not each.config.illegal_reason(op, limits, n, k)][: 4 * SPACE_SIZE]


def assess(config: Sm90MoeConfig, problem: Problem, limits: DeviceLimits) -> Candidate:
    axes = {"tile_m": config.tile_m, "swapped": config.swap_operands, "evict_first": config.evict_weights_first}
    axes |= {"fuse_quantize": config.fuse_quantize, "fuse_sum": config.fuse_sum}
    for label, tiling in zip(("first", "second"), config.tilings, strict=False):
        axes |= {f"{label}_{name}": value for name, value in tiling._asdict().items() if name != "mma_n"}
    return Candidate(config, launch_us(config, problem, limits), axes)


def _configs(tile_m: int, swapped: bool, problem: Problem, limits: DeviceLimits) -> Iterator[Sm90MoeConfig]:
    op, m, n, _ = problem

    def best(gated: bool) -> list[Tiling]:
        """The likeliest few, with no two of one shape, and each also with a ring that leaves half the SM free."""
        legal = _tilings(tile_m, swapped, op, limits)
        fitting = [each for each in legal if not gated or (each.tile_n in GATED_ROWS and n % (each.tile_n // 2) == 0)]
        fitting.sort(key=lambda each: product_us(each, gated, False, tile_m, swapped, problem, limits))
        kinds: dict[object, Tiling] = {}
        for each in fitting:
            kinds.setdefault((each.tile_n, each.num_consumer, each.ping_pong, each.overlap_promotion), each)
        kept = [*kinds.values()][:_TILINGS_KEPT]
        halved = (_with_stages(each, tile_m, swapped, op, limits, 2) for each in kept if each.num_consumer == 1)
        return [*kept, *filter(None, halved)] if tile_m <= 16 else kept

    fusing = (True, False) if op.is_moe and problem.routing.rows(m) <= _FUSED_UP_TO else (False,)
    read_once = problem.routing.rows(m) / problem.routing.used_experts(m) <= tile_m / 2
    pairings = product(*map(best, (True, False) if op.is_moe else (False,)))
    for tilings, fuse_quantize, fuse_sum in product(pairings, fusing, fusing):
        flags = {"swap_operands": swapped, "fuse_sum": fuse_sum, "evict_weights_first": read_once}
        config = Sm90MoeConfig.of(tile_m, *tilings, **flags)
        fuses = fuse_quantize and op.is_fp8 and not config.quantizes_in_tile(op)
        yield config.model_copy(update={"fuse_quantize": fuses})


@cache
def _tilings(tile_m: int, swapped: bool, op: Op, limits: DeviceLimits) -> list[Tiling]:
    found = []
    widths = GATED_ROWS if swapped else (128, 192, 256)
    teams = ((1, False), (2, False), (2, True), *[(3, False)] * (tile_m == 192 and not swapped))
    for tile_n, (consumers, ping_pong), slices, overlap in product(widths, teams, (1, 2, 4), {False, op.promotes}):
        tile_q = tile_m if swapped else tile_n
        widest = 256 if not op.promotes else 64 if overlap else 128
        mma_n = next(each for each in range(min(widest, tile_q), 0, -8) if tile_q % each == 0)
        tiling = Tiling(tile_n, slices * SLICE_BYTES // op.element_bytes, mma_n, 2, consumers, ping_pong, overlap)
        found.append(_with_stages(tiling, tile_m, swapped, op, limits, 1))
    return [each for each in found if each]


@cache
def _with_stages(
    tiling: Tiling, tile_m: int, swapped: bool, op: Op, limits: DeviceLimits, blocks: int
) -> Tiling | None:
    """With the deepest ring that lets this many blocks share an SM, if that has three stages or more."""
    if tiling_fault(tiling, tile_m, swapped, op, limits):
        return None
    layout, room = dense_twin(tiling, tile_m, swapped, op).layout(op), (limits.shared_bytes + 1024) // blocks - 1024
    depths = range(_MOST_STAGES, 2, -1)
    fitting = (each for each in depths if staging_offsets(layout._replace(stages=each), room)[1] <= room)
    return next((tiling._replace(num_pipeline_stages=each) for each in fitting), None)
