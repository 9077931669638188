"""A rough estimate of the Hopper kernel's time from waves and the roofline, for many tilings at once.

The constants are rough readings from an H100. They only order the candidates: the search learns their errors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tuning_tables import DeviceLimits, Problem
from tuning_tables.configs.sm90_layout import SLICE_BYTES, Layout, slice_elements, slice_widening

CYCLES_PER_US = 1600
MEMORY_BYTES_PER_US = 3.1e6
SM_BYTES_PER_US = 120e3
LOAD_LATENCY_US = 0.9
_START_US = 2.1
_TILE_AREA = 128 * 128

Numbers = NDArray[np.float64]


class Tilings(NamedTuple):
    """Many tilings as arrays, with one element for each pair of a layout and a cluster shape."""

    tile_m: Numbers
    tile_n: Numbers
    cluster_n: Numbers
    cluster_m: Numbers
    splits: Numbers
    slices: Numbers
    stages: Numbers
    tensor_cycles: Numbers
    serial_cycles: Numbers
    ping_pong: Numbers
    unbuffered: Numbers
    resident: Numbers
    gated: Numbers

    @classmethod
    def of(cls, blocks: Sequence[tuple[Layout, int, int]], limits: DeviceLimits) -> "Tilings":
        """Make the arrays from layouts, each of which comes with its cluster's size along N and along M."""
        rows = [
            (
                *((layout.tile_q, layout.tile_p) if layout.swapped else (layout.tile_p, layout.tile_q)),
                *(cluster_n, cluster_m, layout.splits, layout.slices, layout.stages),
                *slice_cycles(layout),
                layout.ping_pong,
                1 - layout.store_buffers(limits.shared_bytes) * 64 / (layout.out_bands * layout.out_q),
                resident_blocks(layout, limits),
                layout.gated,
            )
            for layout, cluster_n, cluster_m in blocks
        ]
        return cls(*np.array(rows, dtype=np.float64).reshape(-1, len(cls._fields)).T)


def resident_blocks(layout: Layout, limits: DeviceLimits) -> int:
    """Return how many blocks of a layout fit on one SM, by shared memory and by registers."""
    by_memory = (limits.shared_bytes + 1024) // (layout.offsets(limits.shared_bytes).end + 1024)
    parts = layout.slices * layout.widening * layout.bands // layout.k_sharers
    decodes_ahead = layout.repacked and parts > 2  # a third part is then in registers beside the other two
    registers = layout.accumulator_registers + 40 + 16 * decodes_ahead
    return max(1, min(by_memory, 65536 // (layout.threads * registers)))


def slice_cycles(layout: Layout) -> tuple[float, float]:
    """Return the cycles for one slice of K: how long the tensor cores are busy, and how long one warpgroup takes."""
    units = layout.bands * layout.tile_q // layout.mma_n
    unit = 4 * max(layout.mma_n / 2, 18 + layout.mma_n / 4)  # narrow ones wait for shared memory
    if layout.widening > 1:  # for each part of 64 rows by 64 elements
        parts = layout.widening * layout.bands / layout.k_sharers
        busy, alone = max(185 + 0.55 * layout.tile_q, 30 + 2 * layout.tile_q), 240 + 1.4 * layout.tile_q
        if layout.repacked:  # not read from a GPU, but scaled from the line above by the count of instructions
            busy, alone = max(95 + 0.55 * layout.tile_q, 10 + 2 * layout.tile_q), 160 + 1.4 * layout.tile_q
        return parts * layout.consumers * busy, parts * alone + 60 / layout.slices
    if not layout.partial_sums:
        return units * layout.team * unit * (1 + 2 / layout.mma_n), units * unit + 30 / layout.slices
    promotion = 110 + (1.5 + layout.block_scaled * (0.3 + layout.swapped)) * layout.mma_n
    if layout.block_scaled and layout.partial_sums == 1 and layout.padded_p * layout.tile_q >= _TILE_AREA:
        promotion -= 70  # such a tile's loop overhead overlaps a wgmma
    stalls = units if layout.partial_sums == 1 else 1 / layout.slices
    # With more than two units in turn, one warpgroup's additions rarely leave the tensor cores idle.
    gaps = (2 if units * layout.team > 2 * layout.slices else 6) / layout.mma_n
    if layout.block_scaled:  # each scale that is read takes shared memory from the tensor cores
        gaps += (0.2 if layout.swapped else 0.03 + 2 / layout.scale_span) + 0.06 * (layout.partial_sums > 1)
    return units * layout.team * unit * (1 + gaps), units * unit + stalls * promotion


def estimate_us(t: Tilings, problem: Problem, limits: DeviceLimits) -> Numbers:
    """Return the estimated time of each tiling on a problem."""
    op, m, n, k = problem
    sharers = t.cluster_n * t.cluster_m
    cluster = sharers * t.splits
    tiles_m = np.ceil(m / (t.tile_m * t.cluster_m)) * t.cluster_m
    blocks = tiles_m * np.ceil(n / (t.tile_n * t.cluster_n)) * t.cluster_n * t.splits
    # Clusters must fit inside a group of 16 or 18 SMs, so large ones leave some idle.
    sms = np.where((cluster > 2) & (t.resident == 1), limits.sm_count * 10 // 11 // cluster * cluster, limits.sm_count)
    waves = np.ceil(blocks / np.maximum(sms, 1))
    together = np.minimum(waves, t.resident)
    slices = np.ceil(np.ceil(k / (slice_elements(op) * t.slices)) / t.splits) * t.slices
    rows = np.minimum(t.tile_m, m) * slice_widening(op) + t.tile_n * op.weight_bytes(slice_elements(op)) / SLICE_BYTES

    math_us = np.maximum(t.tensor_cycles, t.serial_cycles / together) / CYCLES_PER_US
    feed_us = rows * SLICE_BYTES / SM_BYTES_PER_US
    latency_us = LOAD_LATENCY_US / ((t.stages - 1) * t.slices * together)
    slice_us = _soft_max(math_us, feed_us, latency_us) * np.where(sharers == 1, 1, np.where(waves > 2, 0.995, 1.03))

    area = t.tile_m * t.tile_n / _TILE_AREA
    epilogue_us = 0.15 + area * (0.45 + 0.3 * t.unbuffered) + (t.splits > 1) * (0.3 + 0.8 * area)
    epilogues = np.where(t.ping_pong, 1.3 + 0.4 * waves * t.unbuffered**2, waves / together)
    compute_us = 0.4 + waves * slices * slice_us + (epilogues - 1) * epilogue_us
    memory_us = problem.traffic_bytes / MEMORY_BYTES_PER_US * (1 + 0.04 / t.slices + 0.01 * (tiles_m > 1))
    clustering_us = 0.25 * (sharers > 1) + 0.03 * t.splits
    if op.is_blockwise:  # a gated tile of any other width leaves the quantising to a second kernel
        epilogue_us = epilogue_us + t.gated * (t.tile_n != 256) * 1.5 * m * n / MEMORY_BYTES_PER_US
    return _START_US + _soft_max(compute_us, memory_us) + epilogue_us + clustering_us + 0.01 * t.stages


def _soft_max(*limits: Numbers) -> Numbers:
    """Return a smooth maximum of some bounds on time, since two that are close cost more than either alone."""
    return np.asarray(sum(limit**10 for limit in limits) ** 0.1)
