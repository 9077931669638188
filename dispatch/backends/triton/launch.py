"""Launching the Triton kernel through the driver, which takes a third of the host time of Triton's own launcher."""

import ctypes
import struct
import threading

from tuning_tables.configs.triton import TritonConfig

from ...cuda import ALIGNMENT, driver
from ...cuda.cache import Binary
from ...cuda.launcher import Launcher, launch_config
from ...errors import UnsupportedCallError
from ..call import Call
from .program import POINTERS

_ADDED_AT_ONCE = 512
"""The columns that one block of the split-K reduction adds up."""
_HIDDEN_ARGUMENTS = 4
"""Triton appends pointers to scratch memory, which this kernel does not use. Spare arguments do no harm."""

_write_addresses = struct.Struct(f"{len(POINTERS)}Q").pack_into


def numbers(config: TritonConfig, call: Call) -> list[int]:
    """Return the kernel's integer arguments, which follow `adding_up`."""
    unit = ALIGNMENT // call.op.element_bytes
    strides = ((call.stride_a, unit), (call.stride_w, unit), (call.stride_d, 8))
    if any(stride % step for stride, step in strides):
        raise UnsupportedCallError(f"rows must be a multiple of {ALIGNMENT} bytes apart")
    steps = (call.scale_strides.a, call.scale_strides.w, call.scale_strides.a_k, call.scale_strides.w_k)
    group_m = min(config.group_m, -(-call.m // config.block_tile_shape[0]))
    sizes = [call.m, call.n // 8, call.k // unit, *(stride // step for stride, step in strides), *steps]
    if max(*sizes, call.n, call.k * config.splits, _slots(config, call)) >= 2**30:
        raise UnsupportedCallError("a dimension is too large")
    return [int(call.bias), *sizes, group_m, config.splits]


def grids(config: TritonConfig, call: Call) -> list[int]:
    """Return the number of blocks in each launch: the GEMM, and with split-K the reduction."""
    blocks = min(_slots(config, call), config.persistent_blocks or 2**30)
    return [blocks, call.m * -(-call.n // _ADDED_AT_ONCE)][: 1 + (config.splits > 1)]


def _slots(config: TritonConfig, call: Call) -> int:
    tile_m, tile_n, _ = config.block_tile_shape
    return -(-call.m // tile_m) * -(-call.n // tile_n) * config.splits


class TritonLaunch:
    """A prepared launch of the Triton kernel. Each call updates its arguments in place, under a lock."""

    def __init__(self, binary: Binary, config: TritonConfig, call: Call, index: int) -> None:
        from .. import scratch

        function = driver.load_function(binary.image, binary.entry, index)
        self._scratch, self._index = scratch, index
        self._partial_bytes = 4 * config.splits * call.m * call.n if config.splits > 1 else 0
        # Every value has 8 bytes, of which a 32-bit argument reads the low half.
        values = [*[0] * len(POINTERS), 0, *numbers(config, call), *[0] * _HIDDEN_ARGUMENTS, 1]
        self._values = (ctypes.c_int64 * len(values))(*values)
        *places, one = (ctypes.addressof(self._values) + 8 * at for at in range(len(values)))
        adding_up = [one if at == len(POINTERS) else place for at, place in enumerate(places)]
        self._launchers = [
            Launcher(function, launch_config([blocks], 32 * config.num_warps, binary.shared_bytes), arguments, index)
            for blocks, arguments in zip(grids(config, call), (places, adding_up), strict=False)
        ]
        self._lock = threading.Lock()

    def run(self, stream: int, *, a: int, w: int, d: int, scale_a: int = 0, scale_w: int = 0, bias: int = 0) -> None:
        """Launch the GEMM. This method is a `Launch`."""
        partials = self._partial_bytes and self._scratch.allocate(self._partial_bytes, self._index, stream)
        try:
            with self._lock:
                _write_addresses(self._values, 0, a, w, d, scale_a, scale_w, bias, partials)
                for launcher in self._launchers:
                    launcher.launch(stream)
        finally:
            if partials:
                self._scratch.release(partials)
