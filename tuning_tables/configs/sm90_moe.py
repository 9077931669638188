"""The config of our Hopper kernels for experts. Each of their GEMMs has the layout of an `sm90` config."""

from functools import lru_cache
from typing import Annotated, NamedTuple

from pydantic import Field

from ..devices import DeviceLimits, shared_memory_fault
from ..families import GROUPED, MOE
from ..ops import Op, shape_fault
from ..weight_formats import FP8_BLOCK, FP8_FORMATS, HALF_FORMATS, INT4_FORMATS, MXFP4, MXFP4_MARLIN, SCALE_BLOCK
from .base import Config, Count, Flag, Natural, kernel_ops
from .sm90 import Sm90Config
from .sm90_layout import SLICE_BYTES, Layout

Counts = Annotated[tuple[Count, ...], Field(min_length=1, max_length=2)]
Flags = Annotated[tuple[Flag, ...], Field(max_length=2)]

GATED_ROWS = (32, 64, 128, 256)
"""The allowed rows of a gate-up tile. Half are gate and half up, and a power of two lanes share each token's half."""
SWIZZLED_ROWS = (64, 128, 192, 256)
"""The allowed rows of any tile of swizzled MXFP4 weights."""
TILED_WIDTHS = (64, 128, 256)
"""The allowed output columns of a tile of weights in Marlin's layout. A gate-up tile has twice as many rows."""


class Tiling(NamedTuple):
    """The fields of a config that belong to one of its GEMMs."""

    tile_n: int
    tile_k: int
    mma_n: int
    num_pipeline_stages: int
    num_consumer: int
    ping_pong: bool = False
    overlap_promotion: bool = False
    direct_store: bool = False


def main_loop_op(op: Op) -> Op:
    """Return the dense op whose pipeline stages and main loop an op's GEMMs have.

    MXFP4 experts take int4's sizes: their slices are 128 of K and have room for scales, unlike those of dense MXFP4.
    """
    return Op.INT4_BF16 if op.is_mx else op.dense


@lru_cache(4096)
def dense_config(tiling: Tiling, tile_m: int, swapped: bool, op: Op) -> Sm90Config:
    """Return the config of the dense kernel that has the same pipeline stages and main loop as a tiling."""
    fields = tiling._replace(direct_store=True)._asdict()
    return Sm90Config(
        mma_shape=(64, fields.pop("mma_n"), 32 // op.element_bytes),
        block_tile_shape=(tile_m, fields.pop("tile_n"), fields.pop("tile_k")),
        swap_operands=swapped,
        **fields,
    )


def tiling_layout(tiling: Tiling, tile_m: int, swapped: bool, op: Op) -> Layout:
    """Return how a tiling divides a block's threads, registers and pipeline stages."""
    return dense_config(tiling, tile_m, swapped, op).layout(main_loop_op(op))


def staging_offsets(layout: Layout, direct: bool, shared_limit: int) -> tuple[int, int]:
    """Return the start and end of the shared memory that follows the dense layout.

    It holds the tile's output in 16 bits, the tile's position, and one word for each token.
    """
    tile_m, tile_n = (layout.tile_q, layout.padded_p) if layout.swapped else (layout.padded_p, layout.tile_q)
    start = -(-layout.offsets(shared_limit).end // 16) * 16
    return start, start + -(-tile_m // 16) * 16 * (2 * tile_n + 16) * (not direct) + 32 + 4 * tile_m


def tiling_fault(tiling: Tiling, tile_m: int, swapped: bool, op: Op, limits: DeviceLimits) -> str | None:
    """Return why one GEMM of a config cannot have this tiling, or None."""
    if fault := dense_config(tiling, tile_m, swapped, op).illegal_reason(main_loop_op(op), limits):
        return fault.replace(main_loop_op(op), op) if op.is_weight_only else fault
    layout = tiling_layout(tiling, tile_m, swapped, op)
    if op.is_weight_only and (tiling.ping_pong or layout.tile_p != layout.padded_p):
        return f"{op} needs a tile_n that is a multiple of 64 for each consumer, and no ping_pong"
    if tiling.tile_n % 16 or not (swapped or layout.tile_p == layout.padded_p):
        return "tile_n must be a multiple of 16, and without swap_operands tile_m one of 64 for each consumer"
    if tiling.direct_store and not op.has_swizzled_experts and (swapped or tiling.tile_n % 64):
        return "direct_store needs a tile_n that is a multiple of 64, and no swap_operands"
    _, end = staging_offsets(layout, tiling.direct_store, limits.shared_bytes)
    return shared_memory_fault(end, limits.shared_bytes)


class Sm90MoeConfig(Config):
    """A config of our kernels for experts. docs/moe_kernel.md has the meaning of each field.

    Each list has a value for the gate-up GEMM and one for the down GEMM, or just one for a grouped GEMM.
    """

    backend = "sm90_moe"
    ops = kernel_ops(
        backend, [MOE, GROUPED], [*HALF_FORMATS, *FP8_FORMATS, FP8_BLOCK, MXFP4, MXFP4_MARLIN, *INT4_FORMATS]
    )

    tile_m: Count
    tile_n: Counts
    tile_k: Counts
    mma_n: Counts
    num_pipeline_stages: Counts
    num_consumer: Counts
    ping_pong: Flags = ()
    overlap_promotion: Flags = ()
    direct_store: Flags = ()
    swap_operands: Flag = False
    fuse_quantize: Flag = False
    fuse_sum: Flag = False
    evict_weights_first: Flag = False
    prefetch_bytes: Natural = 0

    @classmethod
    def of(cls, tile_m: int, *tilings: Tiling, **flags: int) -> "Sm90MoeConfig":
        lists = dict(zip(Tiling._fields, zip(*tilings, strict=True), strict=True))
        return cls.model_validate(
            {"tile_m": tile_m, **{name: lists[name] for name in lists if any(lists[name])}} | flags
        )

    @property
    def tilings(self) -> tuple[Tiling, ...]:
        lists = (getattr(self, name) or [False] * len(self.tile_n) for name in Tiling._fields)
        return tuple(Tiling(*values) for values in zip(*lists, strict=False))

    def dense_configs(self, op: Op) -> list[Sm90Config]:
        """Return the equivalent dense config of each GEMM."""
        return [dense_config(tiling, self.tile_m, self.swap_operands, op) for tiling in self.tilings]

    def shared_offsets(self, op: Op, limits: DeviceLimits) -> list[tuple[int, int]]:
        """Return each GEMM's `staging_offsets`."""
        layouts = ((tiling_layout(each, self.tile_m, self.swap_operands, op), each) for each in self.tilings)
        return [staging_offsets(layout, each.direct_store, limits.shared_bytes) for layout, each in layouts]

    def quantizes_in_tile(self, op: Op) -> bool:
        """Return whether a gate-up tile holds all values that share a scale, so that it can quantise them alone."""
        return op.is_blockwise and self.tile_n[0] == 2 * SCALE_BLOCK

    def _fault(self, op: Op, limits: DeviceLimits, n: int | None, k: int | None) -> str | None:
        gemms = 1 + op.is_moe
        if any(len(getattr(self, name)) not in (0, gemms) for name in Tiling._fields):
            return f"each list needs {gemms} values for {op}"
        if op.has_swizzled_experts and self.direct_store != (True, False):
            return f"{op} needs direct_store for gate-up, and none for down"
        if op.has_tiled_experts and (self.tile_n[0] / 2 not in TILED_WIDTHS or self.tile_n[1] not in TILED_WIDTHS):
            return f"{op} needs a tile_n of 128 or 256 for gate-up, and of 64, 128 or 256 for down"
        if op.is_moe and not op.has_swizzled_experts and self.tile_n[0] not in GATED_ROWS:
            return f"the first tile_n must be one of {', '.join(map(str, GATED_ROWS))}"
        faults = (tiling_fault(each, self.tile_m, self.swap_operands, op, limits) for each in self.tilings)
        return next(filter(None, faults), None) or self._problem_fault(op, n or 0, k or 0)

    def _problem_fault(self, op: Op, n: int, k: int) -> str | None:
        if op.has_swizzled_experts:
            return shape_fault(op, n, k)
        if op.has_tiled_experts:
            is_ragged = k % self.tile_k[0] or n % self.tile_k[1]
            return shape_fault(op, n, k) or (f"{op} needs each tile_k to divide its GEMM's K" if is_ragged else None)
        multiple = SLICE_BYTES if op.is_blockwise else 16 // op.element_bytes
        if n % multiple or k % multiple:
            return f"N and K must be multiples of {multiple} for {op}"
        if op.is_moe and n % (self.tile_n[0] // 2):
            return "N must be a multiple of half the first tile_n"
        return None

    def summation_order(self) -> tuple[object, ...]:
        return (self.backend,)

    def summary(self) -> str:
        tiles = (
            f"{self.tile_m}x{each.tile_n}x{each.tile_k} in {each.num_pipeline_stages} stages"
            + " ping-pong" * each.ping_pong
            for each in self.tilings
        )
        flags = {"swapped": self.swap_operands, "fused quantize": self.fuse_quantize, "fused sum": self.fuse_sum}
        return f"sm90_moe {', '.join([*tiles, *(name for name in flags if flags[name])])}"
