"""The thread-block layouts that the search draws on. They do not depend on the problem's size.

P is the operand on `wgmma`'s 64-row side, and Q is the other one: tokens and weights, or the reverse when swapped.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product

from tuning_tables import DeviceLimits, Op
from tuning_tables.configs.sm90_layout import STORE_BOX, Layout, slice_widening

from .dense import kernels_of
from .estimate import Tilings

# Each Q width is a kernel of its own, so there are few. P is a launch argument, and may be any multiple of 8.
_TOKEN_WIDTHS = (8, 16, 24, 32, *range(48, 225, 16), 256)
_WEIGHT_WIDTHS = (*range(16, 65, 8), *range(80, 225, 16), 256)
_BOX_BYTES = STORE_BOX * STORE_BOX * 2
_NARROW = 64
_SHRINK_BLOCK_BYTES = 6400
"""The shared memory to leave free in decode, so that a block of the LoRA shrink kernel runs beside the GEMM's."""
_MOST_STAGES = 12
_SLICES = (1, 2, 4)
_WEIGHT_ONLY_TEAMS = (
    *((tile_p, consumers, consumers > 1) for tile_p in (48, 64) for consumers in (1, 2, 4)),
    *((tile_p, 2, False) for tile_p in (96, 112, 128, 224, 256)),
    *((192, 3, False), (224, 4, False), (256, 4, False)),
)
"""For weight-only formats: the tile's P side, the number of consumer warpgroups, and whether they share K."""
_REPACKED_TEAMS = (
    *_WEIGHT_ONLY_TEAMS,
    (32, 4, True),
    (128, 2, True),
    *((tile_p, 4, True) for tile_p in (96, 112, 128)),
)
"""Repacked weights cost less to decode, so more padding rows can pay."""


@cache
def layouts(op: Op, shared_bytes: int) -> tuple[list[tuple[Layout, int, int]], Tilings]:
    """Return each layout at its useful pipeline depths, with each cluster shape that suits it, and their `Tilings`."""
    blocks = []
    for layout in kernels_of(op.family).layouts(_weight_only_shapes(op) if op.is_weight_only else _plain_shapes(op)):
        if depths := pipeline_depths(layout, shared_bytes):
            large = layout.tile_p >= 128 and layout.tile_q >= 96 and layout.splits == 1
            clusters = [(1, 1), (1, 2), (2, 1)] if large and layout.tile_p == layout.padded_p else [(1, 1)]
            clusters = [each for each in clusters if each[1] == 1 or not layout.repacked]
            blocks += [(layout._replace(stages=depth), *cluster) for depth in depths for cluster in clusters]
    return blocks, Tilings.of(blocks, DeviceLimits(arch=90, sm_count=1, shared_bytes=shared_bytes, l2_bytes=1))


def pipeline_depths(layout: Layout, shared_bytes: int) -> list[int]:
    """Return the deepest pipelines that leave room for a second block, or for all, two or no staging buffers."""
    spare = shared_bytes - layout._replace(stages=0, direct_store=True).offsets(shared_bytes).end
    if layout.has_adapters and (layout.tile_q if layout.swapped else layout.tile_p) <= _NARROW:
        spare -= _SHRINK_BLOCK_BYTES
    per_stage = layout.stage_bytes + 16 + layout.stage_scale_bytes
    boxed = layout.splits == layout.k_sharers == 1 and layout.tile_p == layout.padded_p
    buffers = boxed * layout.consumers * layout.out_bands * (layout.out_q // STORE_BOX) * _BOX_BYTES
    reserves = [buffers, min(buffers, layout.consumers * 2 * _BOX_BYTES), 0]
    if layout.tile_q <= 128 and layout.tile_p <= 128:
        reserves.append(shared_bytes // 2 + 1024 + buffers)
    depths = {min(_MOST_STAGES, (spare - reserve) // per_stage) for reserve in reserves}
    if layout.widening > 1 and not layout.repacked:  # the scales' loads queue behind those that fill a deep pipeline
        depths.add(min(4, max(depths)))
    return [depth for depth in depths if depth >= 3 and not layout._replace(stages=depth).fault(shared_bytes)]


def _plain_shapes(op: Op) -> Iterator[Layout]:
    """Yield the layouts for formats whose weights go from shared memory straight to the tensor cores."""
    for swapped, tile_q in [*product([False], _WEIGHT_WIDTHS), *product([True], _TOKEN_WIDTHS)]:
        for tile_p, consumers, ping_pong in _teams(swapped, tile_q):
            if swapped and tile_p == tile_q:
                continue  # the same work as the unswapped layout
            for slices, splits in product(_SLICES, _splits(tile_p, tile_q)):
                if (ping_pong and slices > 1) or (splits > 1 and (ping_pong or consumers > 2)):
                    continue
                if tile_p + tile_q < {1: 160, 2: 56, 4: 0}[slices]:
                    continue  # longer runs of each row read faster, and small stages have room for them
                plain = Layout(
                    *(tile_p, tile_q, slices, tile_q, 0, consumers, swapped, ping_pong),
                    *(0, splits, False, op.is_blockwise),
                )
                yield from (layout for layout in _promotions(plain, op) if _has_registers(layout))


def _weight_only_shapes(op: Op) -> Iterator[Layout]:
    """Yield the layouts for weight-only formats. Decoding costs as much for a padding row, and needs many warps."""
    repacked = op.weight_format.repacked
    teams, stage_slices = (_REPACKED_TEAMS, (*_SLICES, 8)) if repacked else (_WEIGHT_ONLY_TEAMS, _SLICES)
    for tile_q, (tile_p, consumers, shares_k) in product(_TOKEN_WIDTHS, teams):
        for slices, splits in product(stage_slices, _splits(tile_p, tile_q)):
            layout = Layout(
                *(tile_p, tile_q, slices, tile_q, 0, consumers, True, False),
                *(0, splits, False, False, slice_widening(op), shares_k),
                repacked=repacked,
                marlin=op.weight_format.marlin,
            )
            if _has_registers(layout) and (tile_q <= 2 * _NARROW or (tile_p == layout.padded_p and not shares_k)):
                yield layout


def _splits(tile_p: int, tile_q: int) -> tuple[int, ...]:
    return (1, 2, 3, 4, 8) if max(tile_p, 64) * tile_q <= 64 * 64 else (1, 2, 3, 4)


def _teams(swapped: bool, tile_q: int) -> Iterator[tuple[int, int, bool]]:
    """Yield each choice of the tile's P side, the number of consumer warpgroups, and whether they use ping-pong."""
    yield from [(64, 1, False), (128, 2, False)]
    if swapped and tile_q <= 2 * _NARROW:
        rows = (*range(16, 64, 8), 80, 96, 104, 112, *range(144, 257, 16))
        yield from ((tile_p, 1 + (tile_p > 64), False) for tile_p in rows if tile_p > 64 or tile_q <= _NARROW)
    elif tile_q >= 32:
        yield from [(192, 3, False), (256, 2, False)]
    if tile_q >= 96:
        yield 128, 2, True
    if tile_q >= 192:
        yield 64, 2, True


def _promotions(layout: Layout, op: Op) -> Iterator[Layout]:
    """Yield a layout with each way of promoting partial sums to fp32 that the op needs and the registers allow."""
    if not op.promotes:
        yield layout
    elif not layout.ping_pong:  # one warpgroup alone cannot keep the tensor cores busy while it promotes
        overlapped = layout._replace(partial_sums=2)
        whole = layout._replace(partial_sums=1)
        halves = overlapped._replace(mma_n=layout.tile_q // 2)
        if layout.slices * layout.bands > 1 and _has_registers(overlapped):
            yield overlapped
        elif _has_registers(whole):
            yield whole
            if layout.tile_q > 128 and layout.slices > 1:
                yield halves
        elif layout.tile_q % 16 == 0:
            yield halves._replace(partial_sums=1)


def _has_registers(layout: Layout) -> bool:
    """Return whether a layout compiles without spilling registers. This is stricter than legality."""
    most = {1: 224, 2: 208, 3: 128, 4: 80}[layout.consumers]
    most -= layout.mma_n // 4 * (layout.block_scaled and layout.swapped)  # a scale for each token
    widest = 192 if layout.consumers == 3 else 256
    accumulators = layout.bands * layout.tile_q
    if layout.repacked and layout.splits > 1 and layout.bands > 1 and accumulators >= 256:
        return False
    return layout.accumulator_registers <= most and layout.mma_n <= widest and accumulators <= 288
