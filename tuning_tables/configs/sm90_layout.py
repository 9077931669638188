"""The budget of one thread block of our Hopper kernel: threads, registers and shared memory.

P is the operand on `wgmma`'s 64-row side, and Q is the other. P is the tokens and Q the weights, or the reverse with
`swap_operands`.
"""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from ..devices import shared_memory_fault
from ..ops import Op
from ..weight_formats import ATOM_ROWS, GROUP_SIZES

MAX_CLUSTER = 8
MAX_STAGES = 32
SLICE_BYTES = 128
"""K is cut into slices of this many bytes: one row of a swizzled tile, and the step of promotion."""
REPACKED_SLICE = 128
"""The elements of K in one slice of a repacked weight."""
STORE_BOX = 64
"""The side of the square TMA boxes in which the output goes through shared memory."""

_MAX_SLICES = 8
_GROUP_ROOM = 2 * 2 * REPACKED_SLICE // min(GROUP_SIZES)
"""The most bytes of scales and offsets that a row has in a slice. With room for them, a config suits every grouping."""
_STORE_BUFFER_BYTES = STORE_BOX * STORE_BOX * 2
_FIXED_BARRIERS = 6
_WORKING_REGISTERS = 24
_ADAPTER_REGISTERS = 40
_CONSUMER_REGISTERS = {1: 255, 2: 232, 3: 152, 4: 112}
_UNSHARED_REGISTERS = {1: 255, 2: 168, 3: 128, 4: 96}


def slice_elements(op: Op) -> int:
    """Return how many elements of K make one slice: 128 bytes of each weight row, or two atoms of a repacked weight."""
    return REPACKED_SLICE if op.weight_format.repacked else SLICE_BYTES * op.widening // op.element_bytes


def slice_widening(op: Op) -> int:
    """Return how many 128-byte slices of tokens go with one slice of weights."""
    return slice_elements(op) * op.element_bytes // SLICE_BYTES


class Offsets(NamedTuple):
    """Where each part of shared memory starts. The pipeline stages come first, at 0."""

    staging: int
    """The output's staging buffers, or the partial sums that other splits send."""
    factors: int
    """The tile's row-wise scales and its bias."""
    block_scales: int
    barriers: int
    end: int


class Layout(NamedTuple):
    """The sizes that follow from a config and an op, in terms of P and Q."""

    tile_p: int
    tile_q: int
    slices: int
    """The slices of K in one pipeline stage."""
    mma_n: int
    stages: int
    consumers: int
    swapped: bool
    ping_pong: bool
    partial_sums: int
    """The sets of registers for partial sums that await promotion to fp32."""
    splits: int
    direct_store: bool
    block_scaled: bool
    widening: int = 1
    """How many slices of Q there are for each slice of P. It is above 1 where weights are decoded to a wider type."""
    shares_k: bool = False
    gated: bool = False
    """Whether the weights' side is the gate's rows and then as many of up's."""
    has_adapters: bool = False
    """Whether shared memory also holds each token's adapter id, after the factors."""
    repacked: bool = False
    """Whether the P side is a run of atoms, whose scales come in the same pipeline stage."""
    marlin: bool = False
    """Whether those atoms are Marlin's, each of which has a whole band's rows."""

    @property
    def out_q(self) -> int:
        """The size of the tile's output on the Q side."""
        return self.tile_q >> (self.gated and not self.swapped)

    @property
    def out_bands(self) -> int:
        """How many bands of output each warpgroup stores."""
        return self.bands >> (self.gated and self.swapped)

    @property
    def gating_fault(self) -> str | None:
        """Why no thread would hold the accumulators of both the gate and up, or None."""
        if not self.repacked:
            plain = not self.swapped and self.splits == 1 and self.tile_q % 16 == 0
            needs = "the tile's N to be a multiple of 16, and neither swap_operands nor splits"
        else:
            plain = self.bands == 2 and self.splits == 1 and self.tile_p % (2 * ATOM_ROWS) == 0
            needs = "the tile's N to be a multiple of 32 that gives each consumer two bands of 64 rows, and no splits"
        return None if plain else f"a gated op needs {needs}"

    @property
    def quantizes_in_tile(self) -> bool:
        """Whether a tile's output is exactly one block scale wide, so that the epilogue can quantise it."""
        return self.gated and self.block_scaled and self.out_q == 128

    @property
    def k_sharers(self) -> int:
        """How many warpgroups each take a part of every stage's K."""
        return self.consumers if self.shares_k else 1

    @property
    def team(self) -> int:
        """How many warpgroups share the rows of one tile."""
        return 1 if self.ping_pong or self.shares_k else self.consumers

    @property
    def bands(self) -> int:
        """How many bands of 64 P rows each warpgroup owns."""
        return -(-self.tile_p // (64 * self.team))

    @property
    def padded_p(self) -> int:
        """The P rows that are multiplied. Those past `tile_p` are neither loaded nor stored."""
        return 64 * self.bands * self.team

    @property
    def q_offset(self) -> int:
        """Where the Q side starts in a slice: after the P side, and aligned for the swizzle.

        A repacked weight's stage has the P sides of all its slices first, and then their Q sides.
        """
        if not self.repacked:
            return self.tile_p * SLICE_BYTES
        return self.tile_p * REPACKED_SLICE // 2 + self.padded_p * _GROUP_ROOM

    @property
    def stage_bytes(self) -> int:
        return (self.q_offset + self.tile_q * self.widening * SLICE_BYTES) * self.slices

    @property
    def stage_scale_bytes(self) -> int:
        """The bytes of block scales in one pipeline stage."""
        rows_m = self.tile_q if self.swapped else self.padded_p
        return 4 * self.slices * (rows_m + 32) * self.block_scaled

    @property
    def scale_span(self) -> int:
        """How many neighbouring rows of a weight tile always share one block scale; 0 without block scales."""
        if not self.block_scaled:
            return 0
        return gcd(128, self.tile_p) if self.swapped else gcd(128, self.mma_n, self.out_q)

    @property
    def accumulator_registers(self) -> int:
        """Each consumer thread's accumulator registers, with those that hold decoded weights."""
        return (self.bands * self.tile_q + self.partial_sums * self.mma_n) // 2 + 48 * (self.widening > 1)

    @property
    def consumer_registers(self) -> int:
        """The registers that each consumer thread claims with `setmaxnreg`; 0 where an even share is enough."""
        even_share = _UNSHARED_REGISTERS[self.consumers]
        needed = self.accumulator_registers + 2 * _WORKING_REGISTERS + _ADAPTER_REGISTERS * self.has_adapters
        enough = self.consumers == 1 or needed <= even_share
        return 0 if enough else _CONSUMER_REGISTERS[self.consumers]

    @property
    def threads(self) -> int:
        return self.consumers * 128 + (128 if self.consumer_registers else 64)

    @lru_cache(maxsize=4096)  # noqa: B019 (a layout is a small value)
    def store_buffers(self, shared_limit: int) -> int:
        """Return each consumer's output staging buffers: as many as its tile fills and the stages leave room for."""
        if self.direct_store or self.splits > 1 or self.k_sharers > 1 or self.tile_p != self.padded_p:
            return 0
        room = (shared_limit - self._offsets(0).end) // (self.consumers * _STORE_BUFFER_BYTES)
        return max(0, min(room, self.out_bands * (self.out_q // STORE_BOX)))

    def offsets(self, shared_limit: int) -> Offsets:
        return self._offsets(self.store_buffers(shared_limit))

    @lru_cache(maxsize=4096)  # noqa: B019 (a layout is a small value)
    def _offsets(self, store_buffers: int) -> Offsets:
        rows_m, rows_n = (self.tile_q, self.padded_p) if self.swapped else (self.padded_p, self.tile_q)
        staging = self.stages * self.stage_bytes
        factors = staging + self.consumers * store_buffers * _STORE_BUFFER_BYTES + self._reduction_bytes
        # The last slice's padding rows are read too, and should not lie where other warps write.
        factors = max(factors, staging + (self.padded_p - self.tile_p - self.tile_q) * SLICE_BYTES)
        factors += (self.k_sharers - 1) * self.padded_p * self.tile_q * 4  # the other K sharers' partial sums
        block_scales = factors + 4 * rows_m * (1 + self.has_adapters) + 8 * rows_n
        barriers = block_scales + self.stages * self.stage_scale_bytes
        return Offsets(staging, factors, block_scales, barriers, barriers + 8 * _FIXED_BARRIERS + 16 * self.stages)

    @property
    def _reduction_bytes(self) -> int:
        """The shared memory for the partial sums that the other K splits send to this one."""
        rounds = -(-self.bands * -(-self.tile_q // 16) // self.splits)
        return rounds * (self.splits - 1) * min(self.tile_q, 16) * 64 * 4 * self.team

    def fault(self, shared_limit: int) -> str | None:
        """Return why no thread block can have this layout, or None."""
        side_p, side_q = ("N", "M") if self.swapped else ("M", "N")
        if self.consumers not in _CONSUMER_REGISTERS:
            return "num_consumer must be 1 to 4"
        if self.ping_pong and (self.consumers != 2 or self.splits > 1):
            return "ping_pong needs two consumers and no split"
        if self.shares_k and (self.ping_pong or self.slices * self.widening // 2 % self.consumers):
            return "consumers_share_k needs a multiple of 128 of the tile's K for each consumer, and no ping_pong"
        if self.tile_p % 8 or self.padded_p > 256:
            return f"the tile's {side_p} must be a multiple of 8, and at most 256 once shared among the consumers"
        if self.repacked and self.tile_p % ATOM_ROWS:
            return f"the tile's {side_p} must be a multiple of {ATOM_ROWS} for a repacked weight"
        if self.marlin and self.tile_p != self.padded_p:
            return f"the tile's {side_p} must give each consumer a multiple of 64 rows in Marlin's layout"
        if self.tile_p <= 64 * self.bands * (self.team - 1):
            return f"the tile's {side_p} leaves a consumer with no rows"
        if self.tile_q % self.mma_n or self.tile_q > 256:
            return f"the tile's {side_q} must be a multiple of mma_shape's n, up to 256"
        if self.slices > _MAX_SLICES:
            most = _MAX_SLICES * REPACKED_SLICE if self.repacked else f"{_MAX_SLICES * SLICE_BYTES} bytes"
            return f"the tile's K must be at most {most}"
        if self.block_scaled and self.scale_span < 16:
            return f"block scales need {'the tile' if self.swapped else 'mma_shape'}'s N to be a multiple of 16"
        if not 2 <= self.stages <= MAX_STAGES:
            return f"num_pipeline_stages must be 2 to {MAX_STAGES}"
        if self.accumulator_registers + _WORKING_REGISTERS > _CONSUMER_REGISTERS[self.consumers]:
            return f"the accumulators need {self.accumulator_registers} registers a thread, which leaves too few"
        return shared_memory_fault(self._offsets(0).end, shared_limit)
