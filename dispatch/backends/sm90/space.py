"""The search space of the Hopper GEMM: the most promising layouts, each with its launch-time choices."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice, product
from typing import Any

import numpy as np

from tuning_tables import DeviceLimits, Op, Problem, RasterOrder, Schedule, Sm90Config
from tuning_tables.configs.sm90 import size_multiples
from tuning_tables.configs.sm90_layout import SLICE_BYTES, Layout, slice_elements
from tuning_tables.keys import is_chained
from tuning_tables.ops import rowwise_op

from ...cuda.launcher import ceil_div
from ..base import Candidate
from .dense import kernels_of
from .estimate import Tilings, estimate_us, resident_blocks
from .layouts import layouts
from .pipeline_depth import with_deepest_pipeline

_HOPELESS = 1.15
"""A layout whose estimate is this many times the best is dropped, unless too few would remain."""
_FEWEST_LAYOUTS = 24
_CROWDING = 1.01
"""Each layout that is already taken makes similar ones look this much slower, which keeps the space varied."""
_PREFETCH_TOTALS = (4.3e6, 2.2e6)
"""The total bytes to prefetch. The first is about what memory delivers while a block starts up."""
_LISTING = threading.Lock()
"""Held while the layouts are listed, so that a sweep's threads do not each repeat that work."""


def candidates(problem: Problem, limits: DeviceLimits, size: int) -> Sequence[Candidate]:
    """Return up to `size` configs worth trying for a problem, best estimate first."""
    op, _, n, k = problem
    n_multiple, k_multiple = size_multiples(op)
    aligned = not n % n_multiple and not k % k_multiple
    if op not in Sm90Config.ops or limits.arch != 90 or not aligned or not kernels_of(op.family).can_run(problem):
        return ()
    return _candidates(problem._replace(op=Op.BF16 if op is Op.FP16 else rowwise_op(op)), limits, size)


@lru_cache(512)
def _candidates(problem: Problem, limits: DeviceLimits, size: int) -> Sequence[Candidate]:
    blocks = _promising(problem, limits, size)
    configs: Iterator[Sm90Config] = (config for block in blocks for config in _configs(*block, problem, limits))
    if is_chained(problem.dims):
        deepened = partial(with_deepest_pipeline, op=problem.op, m=problem.m, n=problem.n, limits=limits)
        configs = iter(dict.fromkeys(twin for each in islice(configs, size) for twin in (deepened(each), each)))
    return sorted(assess(list(islice(configs, size)), problem, limits), key=lambda each: each.estimate_us)


def assess(configs: Sequence[Sm90Config], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
    """Return each config with its estimate and search coordinates."""
    blocks = [(config.layout(problem.op), *config.cluster_shape[:2]) for config in configs]
    distinct = list(dict.fromkeys(blocks))
    times = dict(zip(distinct, estimate_us(Tilings.of(distinct, limits), problem, limits).tolist(), strict=True))
    return [_candidate(config, times[block]) for config, block in zip(configs, blocks, strict=True)]


def _candidate(config: Sm90Config, layout_us: float) -> Candidate:
    """Return a config's candidate. Its estimate is that of its layout, adjusted for its launch-time choices."""
    estimate = layout_us * (1 + 0.02 * (config.schedule is Schedule.TILE2D)) + 0.2 * (not config.prefetch_bytes)
    axes = {
        **dict(zip(("tile_m", "tile_n", "tile_k"), config.block_tile_shape, strict=True)),
        "stages": config.num_pipeline_stages,
        "consumers": config.num_consumer,
        "cluster_n_peers": config.cluster_shape[0] - 1,
        "cluster_m_peers": config.cluster_shape[1] - 1,
        "extra_splits": (config.splits or 1) - 1,
        "overlapped": config.overlap_promotion,
        "swapped": config.swap_operands,
        "ping_pong": config.ping_pong,
        "shares_k": config.consumers_share_k,
        "direct_store": config.direct_store,
        "evict_first": config.evict_weights_first,
        "prefetch_256": ceil_div(config.prefetch_bytes, 256),
        "persistent": config.schedule is not Schedule.NONE,
        "rectangles": config.schedule is Schedule.TILE2D,
        "along_n": config.raster_order is not RasterOrder.AlongM and config.schedule is not Schedule.DS_SCHEDULER,
    }
    return Candidate(config, estimate, axes)


def _promising(problem: Problem, limits: DeviceLimits, size: int) -> list[tuple[Layout, int, int]]:
    """Return the layouts and cluster shapes with the best estimates, in an order that mixes different kinds."""
    op, m, n, k = problem
    with _LISTING:
        blocks, t = layouts(op, limits.shared_bytes)
    # A tile that is mostly padding has a smaller equivalent, and a split needs K tiles to share out.
    sensible = (t.tile_m * t.cluster_m < 2 * m + 64) & (t.tile_n * t.cluster_n < 2 * n + 64)
    sensible &= (t.splits == 1) | (2 * t.splits * t.slices * slice_elements(op) <= k)
    times = np.where(sensible, estimate_us(t, problem, limits), np.inf)
    taken: Counter[tuple[object, ...]] = Counter()
    scored = []
    hopeful = max(int((times < _HOPELESS * times.min()).sum()), min(_FEWEST_LAYOUTS, int(sensible.sum())))
    for at in np.argsort(times)[: min(hopeful, 2 * size)].tolist():
        layout = blocks[at][0]
        kind = (layout.swapped, layout.ping_pong, layout.splits > 1, layout.consumers, layout.shares_k)
        tile = (*kind, layout.tile_p, layout.tile_q)
        scored.append((times[at] * _CROWDING ** (taken[kind] / 2 + taken[tile] / 2), at))
        taken.update((kind, tile))
    return [blocks[at] for _, at in sorted(scored)]


def _configs(
    layout: Layout, cluster_n: int, cluster_m: int, problem: Problem, limits: DeviceLimits
) -> Iterator[Sm90Config]:
    """Yield a layout's configs: one for each choice of schedule, prefetch, cache hint and way of storing."""
    op, m, n, _ = problem
    tile_m, tile_n = (layout.tile_q, layout.tile_p) if layout.swapped else (layout.tile_p, layout.tile_q)
    tiles_m, tiles_n = ceil_div(m, tile_m), ceil_div(n, tile_n)
    slots = limits.sm_count * resident_blocks(layout, limits)
    waves = tiles_m * tiles_n * layout.splits / slots
    group = ceil_div(2048, tile_m)
    fixed: dict[str, Any] = {
        "mma_shape": (64, layout.mma_n, 32 // op.element_bytes),
        "block_tile_shape": (tile_m, tile_n, layout.slices * slice_elements(op)),
        "num_pipeline_stages": layout.stages,
        "cluster_shape": (cluster_n, cluster_m, 1),
        "num_consumer": layout.consumers,
        "partitioned_multicast": cluster_n * cluster_m > 1,
        "splits": layout.splits if layout.splits > 1 else None,
        "swap_operands": layout.swapped,
        "ping_pong": layout.ping_pong,
        "consumers_share_k": layout.shares_k,
        "overlap_promotion": layout.partial_sums == 2,
    }
    along_m: dict[str, Any] = {"raster_order": RasterOrder.AlongM, "raster_group": group * (tiles_m > 1.5 * group)}
    orders = [along_m | {"schedule": Schedule.TILE1D if waves > 1 else Schedule.NONE}]
    if m > 2048 and waves > 1:
        orders += [
            {"schedule": Schedule.TILE1D, "raster_order": RasterOrder.AlongN, "raster_group": ceil_div(2048, tile_n)},
            {"schedule": Schedule.TILE2D, "raster_order": RasterOrder.AlongM},
        ]
    first_rows = min(n, ceil_div(slots, min(tiles_m, group) * layout.splits) * tile_n) * layout.splits
    prefetches = [min(2048, int(total / first_rows) // SLICE_BYTES * SLICE_BYTES) for total in _PREFETCH_TOTALS]
    prefetches = [*prefetches, 0] if m <= 256 else prefetches[1:]
    evictions = [True] if m <= 256 else [True, False] if m <= 2048 else [False]
    stores = [False, True] if waves <= 1 and layout.store_buffers(limits.shared_bytes) else [False]
    for order, prefetch, evict, direct in product(orders, dict.fromkeys(prefetches), evictions, stores):
        yield Sm90Config(**fixed, **order, prefetch_bytes=prefetch, evict_weights_first=evict, direct_store=direct)
