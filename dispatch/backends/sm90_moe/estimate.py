"""A model of an MoE call's time. Its constants are fitted to an H100's times on five layers, at M from 1 to 4096.

The estimate only orders the candidates, and the search corrects for its errors.
"""

import math
from functools import lru_cache
from statistics import NormalDist

from tuning_tables import DeviceLimits, Problem
from tuning_tables.configs.sm90_layout import SLICE_BYTES, slice_elements
from tuning_tables.configs.sm90_moe import Sm90MoeConfig, Tiling, main_loop_op, tiling_layout

from ...cuda.launcher import ceil_div
from ..sm90.estimate import MEMORY_BYTES_PER_US, slice_cycles

_ROUTE_US = 3.0
_QUANTIZE_US = 2.1
_SUM_US = 1.1
_FUSED_QUANTIZE_US = 3.4
_FUSED_SUM_US = 2.6
_CYCLES_PER_US = 1800
_SM_BYTES_PER_US = 97e3
_L2_BYTES_PER_US = 9.3e6
_LOAD_LATENCY_US = 1.1
_EPILOGUE_US = 0.67
_GATING_US = 2.7
_STORING_US = 0.45
"""`_GATING_US` and `_STORING_US` are the epilogue's times for a tile of 128 x 128 accumulators."""
_TAIL_SHARE = 0.23
"""The share of one tile's time that is lost at the end, when too few SMs are still running to saturate memory."""
_SOFTNESS = 5.5
"""The exponent of the norm in `_soft_max`."""
_SKEW = 0.5
"""The standard deviation of the tokens per expert that uneven routing adds, as a share of their mean."""
_QUANTILES = [NormalDist().inv_cdf((at + 0.5) / 16) for at in range(16)]


def launch_us(config: Sm90MoeConfig, problem: Problem, limits: DeviceLimits) -> float:
    """Return the estimated time of all the kernels of one call, in microseconds."""
    op, m, n, k = problem
    rows, fused = problem.routing.rows(m), (config.fuse_quantize, config.fuse_sum)
    shared = (config.tile_m, config.swap_operands, problem, limits)
    if not op.is_moe:
        return _ROUTE_US + gemm_us(config.tilings[0], False, False, *shared)
    crosses_tiles = op.is_fp8 and not config.quantizes_in_tile(op)
    gate_up, down = config.tilings
    total = _ROUTE_US + gemm_us(gate_up, True, crosses_tiles and fused[0], *shared)
    total += gemm_us(down, False, fused[1], *shared) + 2 * (rows + m) * k / MEMORY_BYTES_PER_US
    total += crosses_tiles * 3 * rows * n / MEMORY_BYTES_PER_US
    return total + _QUANTIZE_US * (crosses_tiles and not fused[0]) + _SUM_US * (not fused[1])


@lru_cache(65536)
def gemm_us(
    tiling: Tiling, gated: bool, fused: bool, tile_m: int, swapped: bool, problem: Problem, limits: DeviceLimits
) -> float:
    """Return the estimated time of one grouped GEMM. `fused` says that its epilogue also quantizes or sums."""
    op, m, n, k = problem
    columns, depth = (2 * n, k) if gated else (k, n) if op.is_moe else (n, k)
    layout = tiling_layout(tiling, tile_m, swapped, op)
    slots = token_tiles(problem, tile_m) * ceil_div(columns, tiling.tile_n)
    waves = slots / limits.sm_count
    waves = math.ceil(waves) if m == 1 else max(1, waves + 0.5)  # one token's tiles are known, and others' vary
    feed = min(_SM_BYTES_PER_US, _L2_BYTES_PER_US / min(slots, limits.sm_count))
    weight_bytes = problem.weight_format.stored_bytes(tiling.tile_n * slice_elements(main_loop_op(op)))
    slice_us = _soft_max(
        max(slice_cycles(layout)) / _CYCLES_PER_US,
        (tile_m * layout.widening * SLICE_BYTES + weight_bytes) / feed,
        _LOAD_LATENCY_US / ((layout.stages - 1) * layout.slices),
    )
    main_us = ceil_div(depth, tiling.tile_k) * layout.slices * slice_us
    area = tile_m * tiling.tile_n / 128**2
    epilogue_us = _EPILOGUE_US + area * (_GATING_US if gated else _STORING_US)
    epilogue_us += fused * (_FUSED_QUANTIZE_US if gated else _FUSED_SUM_US)
    tile_us = _soft_max(main_us, epilogue_us) if tiling.ping_pong else main_us + epilogue_us
    written = 2 * problem.routing.rows(m) * columns * (not gated)
    read = problem.weight_format.stored_bytes(columns * depth) * problem.routing.used_experts(m)
    memory_us = (read + written) / MEMORY_BYTES_PER_US
    return epilogue_us + _soft_max(waves * tile_us - epilogue_us, memory_us + _TAIL_SHARE * main_us)


def _soft_max(*limits: float) -> float:
    """Return a smooth maximum of these times. Two bottlenecks that are close cost more than either alone."""
    return float(sum(max(0, limit) ** _SOFTNESS for limit in limits) ** (1 / _SOFTNESS))


@lru_cache(4096)
def token_tiles(problem: Problem, tile_m: int) -> float:
    """Return the expected number of tiles along M, summed over all experts."""
    used = problem.routing.used_experts(problem.m)
    mean = problem.routing.rows(problem.m) / used
    spread = math.hypot(math.sqrt(max(0, mean - 1)), _SKEW * (mean - 1))
    counts = (min(problem.m, max(1, mean + spread * quantile)) for quantile in _QUANTILES)
    return used * sum(math.ceil(count / tile_m) for count in counts) / len(_QUANTILES)
