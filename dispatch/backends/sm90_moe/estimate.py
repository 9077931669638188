"""A guess at a launch's time. It borrows the dense kernel's constants; the others are reasoned, and not measured.

The guess only orders the candidates: the search learns its errors.
"""

import math
from functools import lru_cache
from statistics import NormalDist

from tuning_tables import DeviceLimits, Problem
from tuning_tables.configs.sm90_layout import SLICE_BYTES
from tuning_tables.configs.sm90_moe import Sm90MoeConfig, Tiling, dense_twin, staging_offsets

from ..sm90.estimate import CYCLES_PER_US, LOAD_LATENCY_US, MEMORY_BYTES_PER_US, SM_BYTES_PER_US, slice_cycles
from ..sm90.schedule import ceil_div

_ROUTE_US, _LAUNCH_US, _COUNTING_US = 3.0, 2.0, 1.3
_L2_BYTES_PER_US = 10.5e6
"""What the dense kernel draws from L2 on an H100 with no multicast, in its better trials."""
_SKEW = 0.5
"""The spread of the experts' popularity, as a share of its mean."""
_QUANTILES = [NormalDist().inv_cdf((at + 0.5) / 16) for at in range(16)]


def launch_us(config: Sm90MoeConfig, problem: Problem, limits: DeviceLimits) -> float:
    op, m, n, k = problem
    rows, fused = problem.routing.rows(m), (config.fuse_quantize, config.fuse_sum)
    shared = (config.tile_m, config.swap_operands, problem, limits)
    if not op.is_moe:
        return _ROUTE_US + product_us(config.tilings[0], False, False, *shared)
    crosses_tiles = op.is_fp8 and not config.quantizes_in_tile(op)
    gate_up, down = config.tilings
    total = _ROUTE_US + product_us(gate_up, True, crosses_tiles and fused[0], *shared)
    total += product_us(down, False, fused[1], *shared) + 2 * (rows + m) * k / MEMORY_BYTES_PER_US
    total += crosses_tiles * 3 * rows * n / MEMORY_BYTES_PER_US
    total += _LAUNCH_US * ((crosses_tiles and not fused[0]) + (not fused[1]))
    # Where the two blocks fit on one SM, down loads weights while gate-up starts and ends.
    sizes = (staging_offsets(twin.layout(op), limits.shared_bytes)[1] + 1024 for twin in config.twins(op))
    together = sum(sizes) <= limits.shared_bytes + 1024 and config.num_consumer == (1, 1)
    return total + _LAUNCH_US * (not together)


@lru_cache(65536)
def product_us(
    tiling: Tiling, gated: bool, fused: bool, tile_m: int, swapped: bool, problem: Problem, limits: DeviceLimits
) -> float:
    op, m, n, k = problem
    columns, depth = (2 * n, k) if gated else (k, n) if op.is_moe else (n, k)
    layout = dense_twin(tiling, tile_m, swapped, op).layout(op)
    slots = token_tiles(problem, tile_m) * ceil_div(columns, tiling.tile_n)
    waves = slots / limits.sm_count
    waves = math.ceil(waves) if m == 1 else max(1, waves + 0.5)  # one token's tiles are known, and others' vary
    feed = min(SM_BYTES_PER_US, _L2_BYTES_PER_US / min(slots, limits.sm_count))
    slice_us = max(
        max(slice_cycles(layout)) / CYCLES_PER_US,
        (tile_m + tiling.tile_n) * SLICE_BYTES / feed,
        LOAD_LATENCY_US / ((layout.stages - 1) * layout.slices),
    )
    main_us = ceil_div(depth, tiling.tile_k) * layout.slices * slice_us
    epilogue_us = 0.3 + (0.7 if gated else 0.4) * tile_m * tiling.tile_n / 128**2 + fused * _COUNTING_US
    if fused and gated and not op.is_blockwise:  # one block quantises whole rows, a warp for each
        main_us += ceil_div(min(m, tile_m), 4 * layout.team) * n / 2000 / min(waves, ceil_div(columns, tiling.tile_n))
    tile_us = max(main_us, epilogue_us) if tiling.ping_pong else main_us + epilogue_us
    written = 2 * problem.routing.rows(m) * columns * (not gated)
    memory_us = (op.weight_bytes(columns * depth) * problem.routing.used_experts(m) + written) / MEMORY_BYTES_PER_US
    return LOAD_LATENCY_US + epilogue_us + float(((waves * tile_us - epilogue_us) ** 6 + memory_us**6) ** (1 / 6))


@lru_cache(4096)
def token_tiles(problem: Problem, tile_m: int) -> float:
    """How many tiles of tokens the experts are likely to have between them."""
    used = problem.routing.used_experts(problem.m)
    mean = problem.routing.rows(problem.m) / used
    spread = math.hypot(math.sqrt(max(0, mean - 1)), _SKEW * (mean - 1))
    counts = (min(problem.m, max(1, mean + spread * quantile)) for quantile in _QUANTILES)
    return used * sum(math.ceil(count / tile_m) for count in counts) / len(_QUANTILES)
