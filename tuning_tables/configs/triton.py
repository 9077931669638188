"""The config of the Triton kernel, which serves Ampere and Ada and may also race on Hopper."""

from ..devices import DeviceLimits, shared_memory_fault
from ..families import DENSE
from ..ops import Op
from ..weight_formats import FP8_BLOCK, FP8_FORMATS, HALF_FORMATS
from .base import Config, Count, Flag, kernel_ops

MAX_SPLITS = 16
PROMOTION_INTERVAL = 128
_MAX_STAGES = 16
_MAX_ACCUMULATORS = 128
"""The most accumulator registers for each thread. Twice as many cannot fit in 255 registers."""


class TritonConfig(Config):
    """A config of the Triton GEMM kernel. docs/backends.md has the meaning of each field."""

    backend = "triton"
    ops = kernel_ops(backend, [DENSE], [*HALF_FORMATS, *FP8_FORMATS, FP8_BLOCK])
    always_stored = frozenset({"num_warps", "num_stages"})

    block_tile_shape: tuple[Count, Count, Count]
    num_warps: Count = 4
    num_stages: Count = 3
    group_m: Count = 8
    persistent_blocks: Count | None = None
    splits: Count = 1
    swap_operands: Flag = False
    evict_weights_first: Flag = False

    def uses_wgmma(self, limits: DeviceLimits) -> bool:
        """Return whether Triton uses `wgmma`, which needs 64 rows and a whole warpgroup, rather than `mma.sync`."""
        return limits.arch == 90 and self._fills_warpgroup

    @property
    def _fills_warpgroup(self) -> bool:
        return self.block_tile_shape[self.swap_operands] >= 64 and self.num_warps >= 4

    def stage_bytes(self, op: Op) -> int:
        tile_m, tile_n, tile_k = self.block_tile_shape
        return (tile_m + tile_n) * tile_k * op.element_bytes

    def shared_bytes(self, op: Op, limits: DeviceLimits) -> int:
        """Return the shared memory of the pipeline stages. `mma.sync` keeps one stage in registers."""
        buffers = self.num_stages - (not self.uses_wgmma(limits))
        return buffers * self.stage_bytes(op)

    def _fault(self, op: Op, limits: DeviceLimits, n: int | None, k: int | None) -> str | None:
        if not (oldest := 89 if op.is_fp8 else 80) <= limits.arch <= 90:
            return f"the triton backend needs sm_{oldest} to sm_90 for {op}, and this GPU is sm_{limits.arch}"
        tile_m, tile_n, tile_k = self.block_tile_shape
        if not {tile_m, tile_n} <= {16, 32, 64, 128, 256} or tile_k not in (32, 64, 128, 256, 512):
            return "the tile's sides must be powers of two: M and N from 16 to 256, K from 32 to 512"
        if op.promotes and tile_k < PROMOTION_INTERVAL:
            return f"the tile's K must be at least {PROMOTION_INTERVAL} for {op}"
        if self.num_warps not in (2, 4, 8, 16):
            return "num_warps must be 2, 4, 8 or 16"
        if not 2 <= self.num_stages <= _MAX_STAGES:
            return f"num_stages must be 2 to {_MAX_STAGES}"
        if self.splits > MAX_SPLITS:
            return f"splits must be at most {MAX_SPLITS}"
        if (registers := tile_m * tile_n // (32 * self.num_warps)) > _MAX_ACCUMULATORS:
            return f"the accumulators need {registers} registers a thread, which leaves too few"
        if (n or 0) % 8 or (k or 0) * op.element_bytes % 16:
            return f"N must be a multiple of 8 and K of {16 // op.element_bytes} for {op}"
        return shared_memory_fault(self.shared_bytes(op, limits), limits.shared_bytes)

    def summary(self) -> str:
        extras = {
            f"split {self.splits}": self.splits > 1,
            f"{self.persistent_blocks} blocks": self.persistent_blocks,
            "swapped": self.swap_operands,
            "evict first": self.evict_weights_first,
        }
        tile = "x".join(map(str, self.block_tile_shape))
        parts = [f"triton {tile}", f"{self.num_stages} stages", f"{self.num_warps} warps"]
        return ", ".join(parts + [name for name, present in extras.items() if present])

    def summation_order(self) -> tuple[object, ...]:
        return self.backend, self.block_tile_shape[2], self.splits, self.swap_operands, self._fills_warpgroup
