"""The budget of one Hopper block: threads, registers and shared memory.

P is the operand on `wgmma`'s 64-row side and Q the other: tokens and weights, or the reverse when swapped.
"""

from typing import NamedTuple

MAX_CLUSTER = 8
SLICE_BYTES = 128
"""K is cut into slices of this many bytes: one row of a swizzled tile, and the step of promotion."""

_STORE_BUFFER_BYTES = 64 * 64 * 2
_FIXED_BARRIERS = 4
_MAX_STAGES = 32
_WORKING_REGISTERS = 24
_CONSUMER_REGISTERS = {1: 255, 2: 232, 3: 152, 4: 104}
_UNSHARED_REGISTERS = {1: 255, 2: 168, 3: 128, 4: 96}


class Layout(NamedTuple):
    tile_p: int
    tile_q: int
    slices: int
    mma_n: int
    stages: int
    consumers: int
    swapped: bool
    ping_pong: bool
    partial_sums: int
    split: bool
    direct_store: bool

    @property
    def team(self) -> int:
        """Warpgroups that share one tile."""
        return 1 if self.ping_pong else self.consumers

    @property
    def bands(self) -> int:
        """Bands of 64 P rows that each warpgroup owns."""
        return self.tile_p // 64 // self.team

    @property
    def stage_bytes(self) -> int:
        return (self.tile_p + self.tile_q) * SLICE_BYTES * self.slices

    @property
    def sum_registers(self) -> int:
        return (self.bands * self.tile_q + self.partial_sums * self.mma_n) // 2

    @property
    def consumer_registers(self) -> int:
        """What each consumer thread takes from the producer's warpgroup; 0 where an even share is enough."""
        even_share = _UNSHARED_REGISTERS[self.consumers]
        enough = self.consumers == 1 or self.sum_registers + 2 * _WORKING_REGISTERS <= even_share
        return 0 if enough else _CONSUMER_REGISTERS[self.consumers]

    @property
    def threads(self) -> int:
        return self.consumers * 128 + (128 if self.consumer_registers else 64)

    @property
    def _needed_bytes(self) -> int:
        factors = 8 * self.tile_p + 4 * self.tile_q if self.swapped else 4 * self.tile_p + 8 * self.tile_q
        return self.stages * (self.stage_bytes + 16) + factors + 8 * _FIXED_BARRIERS

    def store_buffers(self, shared_limit: int) -> int:
        """64x64 output buffers for each consumer: as many as its tile fills and the ring leaves room for."""
        if self.direct_store or self.split:
            return 0
        room = (shared_limit - self._needed_bytes) // (self.consumers * _STORE_BUFFER_BYTES)
        return max(0, min(room, self.bands * (self.tile_q // 64)))

    def shared_bytes(self, shared_limit: int) -> int:
        return self._needed_bytes + self.consumers * self.store_buffers(shared_limit) * _STORE_BUFFER_BYTES

    def fault(self, shared_limit: int) -> str | None:
        """Why no block can be laid out like this, or None."""
        side_p, side_q = ("N", "M") if self.swapped else ("M", "N")
        if self.consumers not in _CONSUMER_REGISTERS:
            return "num_consumer must be 1 to 4"
        if self.ping_pong and (self.consumers != 2 or self.split):
            return "ping_pong needs two consumers and no split"
        if self.tile_p % (64 * self.team) or self.tile_p > 256:
            return f"the tile's {side_p} must be a multiple of {64 * self.team}, up to 256"
        if self.tile_q % self.mma_n or self.tile_q > 256:
            return f"the tile's {side_q} must be a multiple of mma_shape's n, up to 256"
        if not 2 <= self.stages <= _MAX_STAGES:
            return f"num_pipeline_stages must be 2 to {_MAX_STAGES}"
        if self.sum_registers + _WORKING_REGISTERS > _CONSUMER_REGISTERS[self.consumers]:
            return f"the sums need {self.sum_registers} registers a thread, which leaves too few"
        if self._needed_bytes > shared_limit:
            return f"it needs {self._needed_bytes} bytes of shared memory, and the card has {shared_limit}"
        # The owner of a fragment receives it from every split, and ownership is rounded up to whole fragments.
        inbox_bytes = (self.bands * -(-self.tile_q // 16) + MAX_CLUSTER) * 4096 * self.consumers
        if self.split and inbox_bytes > self.stages * self.stage_bytes:
            return "the pipeline is too small to hold the partial sums of a split"
        return None
