"""The search space of the Triton kernel, and a rough estimate of each config's time."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import product

from tuning_tables import DeviceLimits, Op, Problem
from tuning_tables.configs.triton import TritonConfig

from ..base import Candidate, vary_tiles

_MAX_CANDIDATES = 48
"""The most candidates for one problem, since each takes a second or two to compile."""
_CYCLES_PER_US = 1800
_SM_BYTES_PER_US = 60e3
_LOAD_LATENCY_US = 0.9
_MEMORY_BYTES_PER_US = {90: 3.0e6, 89: 0.8e6, 86: 0.65e6, 80: 1.7e6}
_HALF_FLOPS_PER_CYCLE = {90: 4096, 89: 1024, 86: 512, 80: 2048}
"""One SM's 16-bit flops in each cycle, by architecture."""


@lru_cache(512)
def candidates(problem: Problem, limits: DeviceLimits) -> Sequence[Candidate]:
    """Return the configs worth trying for a problem, best estimate first."""
    op, m, n, k = problem
    if op not in TritonConfig.ops or n % 8 or k * op.element_bytes % 16:
        return ()
    configs = []
    for config in _kernels(op, limits):
        tile_m, tile_n, tile_k = config.block_tile_shape
        tiles = -(-m // tile_m) * -(-n // tile_n)
        if tile_m >= 2 * max(m, 16) or tile_n >= 2 * max(n, 32) or (config.swap_operands and m > 128):
            continue
        base = config.model_copy(update={"evict_weights_first": m <= 128})
        splits = [count for count in (2, 4, 8) if tiles * count <= 3 * limits.sm_count and 4 * count * tile_k <= k]
        configs += [base, *(base.model_copy(update={"splits": count}) for count in splits)]
        if tiles > 4 * limits.sm_count and m > 256:
            configs.append(base.model_copy(update={"persistent_blocks": limits.sm_count * _resident(base, op, limits)}))
    ranked = sorted(assess(configs, problem, limits), key=lambda candidate: candidate.estimate_us)
    kept = {id(each) for each in vary_tiles(ranked, 1.02)[:_MAX_CANDIDATES]}
    return [each for each in ranked if id(each) in kept]


def assess(configs: Sequence[TritonConfig], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
    """Return each config with its estimate and search coordinates."""
    return [Candidate(config, _estimate_us(config, problem, limits), _axes(config)) for config in configs]


def _axes(config: TritonConfig) -> dict[str, int]:
    return {
        **dict(zip(("tile_m", "tile_n", "tile_k"), config.block_tile_shape, strict=True)),
        "stages": config.num_stages,
        "warps": config.num_warps,
        "extra_splits": config.splits - 1,
        "swapped": config.swap_operands,
        "persistent": config.persistent_blocks is not None,
    }


@cache
def _kernels(op: Op, limits: DeviceLimits) -> list[TritonConfig]:
    return [config for config in _shapes(op) if not config.illegal_reason(op, limits, None, None)]


def _shapes(op: Op) -> Iterator[TritonConfig]:
    tiles = product((16, 32, 64, 128, 256), (32, 64, 128, 256), (64, 128, 256, 512))
    for (tile_m, tile_n, k_bytes), stages in product(tiles, (3, 4, 6)):
        area, least_area = tile_m * tile_n, {64: 128 * 128, 128: 2048}.get(k_bytes, 0)
        if area < least_area or area * (1 + op.promotes) > 128 * 256:
            continue
        tile = (tile_m, tile_n, k_bytes // op.element_bytes)
        warps = [8] if area * (1 + op.promotes) > 128 * 128 else [4, 8] if area >= 64 * 128 else [4]
        for count, swapped in product(warps, [True] if tile_m < 64 <= tile_n else [False]):
            yield TritonConfig(block_tile_shape=tile, num_warps=count, num_stages=stages, swap_operands=swapped)


def _resident(config: TritonConfig, op: Op, limits: DeviceLimits) -> int:
    """Return how many blocks of a config fit on one SM."""
    tile_m, tile_n, _ = config.block_tile_shape
    registers = tile_m * tile_n * (1 + op.promotes) + 32 * config.num_warps * 64
    return max(1, min((limits.shared_bytes + 1024) // (config.shared_bytes(op, limits) + 1024), 65536 // registers))


def _estimate_us(config: TritonConfig, problem: Problem, limits: DeviceLimits) -> float:
    op, m, n, k = problem
    tile_m, tile_n, tile_k = config.block_tile_shape
    waves = -(-(-(-m // tile_m) * -(-n // tile_n) * config.splits) // limits.sm_count)
    together = min(waves, _resident(config, op, limits))
    rate = _HALF_FLOPS_PER_CYCLE.get(limits.arch, 1024) * 2 / op.element_bytes * _CYCLES_PER_US
    if limits.arch == 90 and not config.uses_wgmma(limits):
        rate *= 0.3 * op.element_bytes
    math_us = 2 * tile_m * tile_n * tile_k / rate * (1 + 16 / tile_m + 16 / tile_n) + 0.06 / together
    feed_us = (min(tile_m, m) + tile_n) * tile_k * op.element_bytes / _SM_BYTES_PER_US
    step_us = max(math_us, feed_us, _LOAD_LATENCY_US / (config.num_stages - 1) / together)
    compute_us = waves * (-(-k // (tile_k * config.splits)) * step_us + 1.2 / together)
    memory_us = problem.traffic_bytes / _MEMORY_BYTES_PER_US.get(limits.arch, 1e6)
    adding_us = (config.splits > 1) * (1.5 + 4 * config.splits * m * n / 2e6)
    return float(2 + (compute_us**6 + memory_us**6) ** (1 / 6) + adding_us)
