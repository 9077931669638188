"""The config of our Hopper GEMM kernel: MAX's fields under MAX's names, and then our own."""

from enum import StrEnum
from functools import lru_cache

from ..devices import DeviceLimits
from ..families import DENSE, GATED, LORA
from ..ops import Op, shape_fault
from ..weight_formats import FP8_BLOCK, FP8_FORMATS, HALF_FORMATS, INT4_FORMATS, MARLIN_FORMATS, MX_FORMATS
from .base import Config, Count, Flag, Natural, kernel_ops
from .sm90_layout import MAX_CLUSTER, SLICE_BYTES, Layout, slice_elements, slice_widening


class Schedule(StrEnum):
    """How output tiles are assigned to thread blocks. MAX numbers these 0 to 3, in this order."""

    NONE = "NONE"
    TILE1D = "TILE1D"
    TILE2D = "TILE2D"
    DS_SCHEDULER = "DS_SCHEDULER"


class RasterOrder(StrEnum):
    """The axis along which tiles follow each other fastest. MAX numbers these 0 and 1."""

    AlongN = "AlongN"
    AlongM = "AlongM"


MOJO_FIELDS = (
    "mma_shape",
    "block_tile_shape",
    "num_pipeline_stages",
    "cluster_shape",
    "num_consumer",
    "partitioned_multicast",
    "grid_shape",
    "schedule",
    "splits",
    "raster_order",
)

_EPILOGUES = {DENSE: (False, False), GATED: (True, False), LORA: (False, True)}
"""The families that the kernel runs, each with whether its epilogue gates, and whether it adds adapters."""


def size_multiples(op: Op) -> tuple[int, int]:
    """Return the numbers that the kernel needs a weight's N and K to be multiples of."""
    if op.weight_format.repacked:
        return op.weight_format.n_multiple, op.weight_format.k_multiple
    return 8, 128 if op.is_weight_only else 16 // op.element_bytes


class Sm90Config(Config):
    """A config of our Hopper GEMM kernel. docs/kernel.md has the meaning of each field."""

    backend = "sm90"
    ops = kernel_ops(
        backend, _EPILOGUES, [*HALF_FORMATS, *FP8_FORMATS, FP8_BLOCK, *MX_FORMATS, *INT4_FORMATS, *MARLIN_FORMATS]
    )
    always_stored = frozenset(MOJO_FIELDS)

    mma_shape: tuple[Count, Count, Count]
    block_tile_shape: tuple[Count, Count, Count]
    num_pipeline_stages: Count
    cluster_shape: tuple[Count, Count, Count] = (1, 1, 1)
    num_consumer: Count = 1
    partitioned_multicast: Flag = False
    grid_shape: tuple[Count, Count] | None = None
    schedule: Schedule = Schedule.NONE
    splits: Count | None = None
    raster_order: RasterOrder | None = None

    swap_operands: Flag = False
    ping_pong: Flag = False
    overlap_promotion: Flag = False
    direct_store: Flag = False
    consumers_share_k: Flag = False
    raster_group: Natural = 0
    evict_weights_first: Flag = False
    prefetch_bytes: Natural = 0

    @lru_cache(maxsize=4096)  # noqa: B019 (a config is a small value)
    def layout(self, op: Op) -> Layout:
        """Return how this config divides a block's threads, registers and shared memory."""
        tile_m, tile_n, tile_k = self.block_tile_shape
        tile_p, tile_q = (tile_n, tile_m) if self.swap_operands else (tile_m, tile_n)
        gated, has_adapters = _EPILOGUES.get(op.family, _EPILOGUES[DENSE])  # `sm90_moe` borrows the dense layout
        return Layout(
            tile_p=tile_p,
            tile_q=tile_q,
            slices=tile_k // slice_elements(op),
            mma_n=self.mma_shape[1],
            stages=self.num_pipeline_stages,
            consumers=self.num_consumer,
            swapped=self.swap_operands,
            ping_pong=self.ping_pong,
            partial_sums=(2 if self.overlap_promotion else 1) if op.promotes else 0,
            splits=self.splits or 1,
            direct_store=self.direct_store,
            block_scaled=op.is_blockwise,
            widening=slice_widening(op),
            shares_k=self.consumers_share_k and op.is_weight_only,
            gated=gated,
            has_adapters=has_adapters,
            repacked=op.weight_format.repacked,
            marlin=op.weight_format.marlin,
        )

    @property
    def cluster_blocks(self) -> int:
        """The thread blocks in one cluster: those that share tiles, times the K splits."""
        return self.cluster_shape[0] * self.cluster_shape[1] * (self.splits or 1)

    def _fault(self, op: Op, limits: DeviceLimits, n: int | None, k: int | None) -> str | None:
        if limits.arch != 90:
            return f"the sm90 backend needs a Hopper GPU, and this one is sm_{limits.arch}"
        if op.is_weight_only and not self.swap_operands:
            return f"{op} needs swap_operands, since only wgmma's 64-row side can come from registers"
        layout = self.layout(op)
        if layout.gated and (fault := layout.gating_fault or self._gated_cluster_fault() or shape_fault(op, n or 0, 0)):
            return fault
        return self._shape_fault(op) or self._problem_fault(op, n, k) or layout.fault(limits.shared_bytes)

    def _gated_cluster_fault(self) -> str | None:
        if self.cluster_shape[1] > 1 + self.partitioned_multicast:
            return "a gated op shares its weights between two blocks at most, and with partitioned_multicast"
        return None

    def _shape_fault(self, op: Op) -> str | None:
        mma_m, mma_n, mma_k = self.mma_shape
        tile_m, tile_n, tile_k = self.block_tile_shape
        along_n, along_m, along_k = self.cluster_shape
        if mma_m != 64 or mma_k != 32 // op.element_bytes or mma_n % 8 or mma_n > 256:
            return f"mma_shape must be (64, n, {32 // op.element_bytes}) for {op}, with n a multiple of 8 up to 256"
        if tile_k % slice_elements(op):
            return f"the tile's K must be a multiple of {slice_elements(op)} for {op}"
        if along_m > 1 and op.weight_format.repacked:
            return f"blocks share only tokens in {op}, so cluster_shape must be 1 along M"
        if along_k != 1:
            return "cluster_shape must end in 1"
        if self.cluster_blocks > MAX_CLUSTER:
            return f"cluster_shape times splits must not exceed {MAX_CLUSTER} blocks"
        if self.partitioned_multicast and (tile_m % (8 * along_n) or tile_n % (8 * along_m)):
            return "partitioned_multicast needs each block's slice of a shared tile to be a multiple of 8 rows"
        if self.grid_shape and self.grid_shape[0] * self.grid_shape[1] > 1 << 16:
            return "grid_shape must not exceed 65536 blocks"
        if self.prefetch_bytes % SLICE_BYTES or self.prefetch_bytes > 1 << 16:
            return f"prefetch_bytes must be a multiple of {SLICE_BYTES} up to 65536"
        return None

    def _problem_fault(self, op: Op, n: int | None, k: int | None) -> str | None:
        n_multiple, k_multiple = size_multiples(op)
        if n is not None and n % n_multiple:
            return f"N must be a multiple of {n_multiple}"
        if k is not None and k % k_multiple:
            return f"K must be a multiple of {k_multiple} for {op}"
        if k is not None and (self.splits or 1) > -(-k // self.block_tile_shape[2]):
            return "splits exceeds the number of K tiles"
        return None

    def summation_order(self) -> tuple[object, ...]:
        splits, sharers = self.splits or 1, self.num_consumer if self.consumers_share_k else 1
        return (self.backend, splits, sharers, self.block_tile_shape[2] if splits * sharers > 1 else None)

    def summary(self) -> str:
        along_n, along_m, _ = self.cluster_shape
        parts = (
            "x".join(map(str, self.block_tile_shape)),
            f"{self.num_pipeline_stages} stages",
            self.schedule.value,
            along_n * along_m > 1 and f"cluster {along_n}x{along_m}",
            (self.splits or 1) > 1 and f"split {self.splits}",
            self.swap_operands and "swapped",
            self.ping_pong and "ping-pong",
            self.consumers_share_k and self.num_consumer > 1 and f"K shared by {self.num_consumer}",
        )
        return f"sm90 {', '.join(part for part in parts if part)}"
