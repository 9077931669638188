"""The search space of an engine's MoE kernel, and a rough estimate of each config's time."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

from tuning_tables import DeviceLimits, Op, Problem
from tuning_tables.configs.engine_moe import EngineMoeConfig, MoeTiles, SglangMoeConfig
from tuning_tables.weight_formats import SCALE_BLOCK

from ..base import Candidate, vary_tiles

_CROWDING = 1.03
"""Each candidate with the same tile makes the next look this much slower, which keeps the space varied."""
_MAX_ACCUMULATORS = 128
"""The most accumulators that one thread may hold. With more, the kernel spills registers."""
_SM_BYTES_PER_US = 60e3
_LOAD_LATENCY_US = 0.9
_RATES = {90: (3.0e6, 7.0e6), 89: (0.8e6, 2.5e6), 86: (0.65e6, 0.9e6), 80: (1.7e6, 2.9e6)}
"""By architecture: the GPU's memory bytes, and one SM's 16-bit flops, in each µs."""


@lru_cache(512)
def candidates(kind: type[EngineMoeConfig], problem: Problem, limits: DeviceLimits) -> Sequence[Candidate]:
    """Return the configs worth trying for a problem, most promising first."""
    op, m, n, k = problem
    rows = min(m, 4 * problem.routing.rows(m) / problem.routing.used_experts(m))  # the rows of a busy expert
    tallest, shortest = 2 * max(rows, 16), min(rows, 512) / 16
    configs = [each for each in _kernels(kind, op, limits) if shortest <= each.block_tile_shape[0] < tallest]
    configs = [each for each in configs if each.block_tile_shape[2] < 2 * max(n, k) and (each.group_m == 1 or m > 8)]
    return vary_tiles(assess(configs, problem, limits), _CROWDING)


def assess(configs: Sequence[EngineMoeConfig], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
    """Return each config with its estimate and search coordinates."""
    return [Candidate(config, _estimate_us(config, problem, limits), _axes(config)) for config in configs]


def _axes(config: EngineMoeConfig) -> dict[str, int]:
    return {
        **dict(zip(("tile_m", "tile_n", "tile_k"), config.block_tile_shape, strict=True)),
        "stages": config.num_stages,
        "warps": config.num_warps,
        "grouped": config.group_m.bit_length() // 3,
        "down_tma": bool(config.gemms[1].tma),
    }


@lru_cache(32)
def _kernels(kind: type[EngineMoeConfig], op: Op, limits: DeviceLimits) -> list[EngineMoeConfig]:
    configs = [kind(**dict(tiles)) for tiles in _tiles(op)]
    if kind is SglangMoeConfig and op.is_blockwise:  # where all its releases have TMA
        configs += [SglangMoeConfig(**dict(each), down=each.model_copy(update={"tma": True})) for each in _tiles(op)]
    return [config for config in configs if not config.illegal_reason(op, limits, None, None)]


def _tiles(op: Op) -> Iterator[MoeTiles]:
    depths = [SCALE_BLOCK] if op.is_blockwise else [size // op.element_bytes for size in (128, 256)]
    sizes = product((16, 32, 64, 128), (32, 64, 128, 256), depths)
    for tile, warps, stages, group_m in product(sizes, (4, 8), (2, 3, 4, 5), (1, 16, 64)):
        accumulators = tile[0] * tile[1] * (1 + op.promotes) // (32 * warps)
        if accumulators <= _MAX_ACCUMULATORS and (warps == 4 or accumulators >= 8):
            yield MoeTiles(block_tile_shape=tile, group_m=group_m, num_warps=warps, num_stages=stages)


def _estimate_us(config: EngineMoeConfig, problem: Problem, limits: DeviceLimits) -> float:
    (up, down), (_, _, n, k) = config.gemms, problem
    return 8 + _gemm_us(up, problem, 2 * n, k, limits) + _gemm_us(down, problem, k, n, limits)


def _gemm_us(tiles: MoeTiles, problem: Problem, n: int, k: int, limits: DeviceLimits) -> float:
    op, (tile_m, tile_n, tile_k) = problem.op, tiles.block_tile_shape
    bytes_per_us, flops_per_us = _RATES.get(limits.arch, _RATES[90])
    experts, rows = problem.routing.used_experts(problem.m), problem.routing.rows(problem.m)
    row_tiles = max(experts, rows / tile_m + experts / 2)  # each expert's last tile is half empty
    waves = math.ceil(row_tiles * -(-n // tile_n) / limits.sm_count)
    registers = tile_m * tile_n * (1 + op.promotes) + 32 * tiles.num_warps * 64
    together = max(1, min(waves, limits.shared_bytes // tiles.shared_bytes(op, limits), 65536 // registers))
    rate = flops_per_us * 2 / op.element_bytes
    if limits.arch == 90 and not tiles.uses_wgmma(op, limits):
        rate *= 0.3 * op.element_bytes
    math_us = 2 * tile_m * tile_n * tile_k / rate * (1 + 16 / tile_m + 16 / tile_n) + 0.06 / together
    feed_us = (min(tile_m, rows / experts) + tile_n) * tile_k * op.element_bytes / _SM_BYTES_PER_US
    step_us = max(math_us, feed_us, _LOAD_LATENCY_US / max(1, tiles.num_stages - 1) / together)
    compute_us = waves * (-(-k // tile_k) * step_us + 1.2 / together)
    memory_us = op.weight_bytes(n * k) * experts / bytes_per_us
    return float((compute_us**4 + memory_us**4) ** (1 / 4))
