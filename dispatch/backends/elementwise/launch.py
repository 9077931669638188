"""A prepared launch of the elementwise kernel, which needs only the addresses and the stream."""

import ctypes
import struct
import threading
from typing import NamedTuple

from ...cuda import driver
from ...cuda.launcher import Launcher, launch_config
from ...errors import UnsupportedCallError
from ..quantization import ScaleMode
from .program import SHARED_BYTES, VECTOR, Arguments, ElementwiseSpec, RowSplit, program_for

_write_addresses = struct.Struct("6Q").pack_into
DEPENDENT_UP_TO = 256
"""With up to this many rows, the kernel starts while the GEMM before it still runs."""
RELEASES_AT_ONCE_UP_TO = 16
"""With up to this many rows, the next GEMM may start then too. With 64 rows, or with block scales, that is slower."""


class RowLayout(NamedTuple):
    """The sizes and strides of one call. Strides count elements, and are multiples of 8. The outputs are contiguous."""

    m: int
    width: int
    """The width of the output."""
    stride_x: int
    stride_residual: int = 0
    stride_earlier: int = 0
    releases_early: bool = False
    """Whether the next kernel may start before this one's wait. Only a GEMM that reads this result is safe then."""


class ElementwiseLaunch:
    """A prepared norm, activation or quantise kernel. If `dependent`, it starts early, and waits before it reads."""

    __slots__ = ("_arguments", "_launch", "_lock")

    def __init__(
        self, spec: ElementwiseSpec, rows: RowLayout, index: int, epsilon: float = 0, dependent: bool | None = None
    ) -> None:
        dependent = rows.m <= DEPENDENT_UP_TO if dependent is None else dependent
        split = RowSplit.of(spec, rows.m, rows.width) if spec.fits(rows.width) else None
        if split is None or not 0 < rows.m * split.pieces < 2**31:
            raise UnsupportedCallError(f"there is no kernel for {rows.m} rows of {rows.width} values")
        binary = program_for(spec, split, driver.gpu(index).limits.arch).build()
        overlap_pays = rows.m <= RELEASES_AT_ONCE_UP_TO and spec.quantization.scales is not ScaleMode.GROUP
        self._arguments = Arguments(
            stride_x=rows.stride_x // VECTOR,
            stride_residual=rows.stride_residual // VECTOR,
            stride_earlier=rows.stride_earlier // VECTOR,
            stride_scales=spec.quantization.column_stride(rows.m),
            width=rows.width // VECTOR,
            pieces=split.pieces,
            prefetches=dependent,
            releases_at_once=rows.releases_early and overlap_pays,
            power_of_two=spec.quantization.power_of_two,
            epsilon=epsilon,
        )
        shape = launch_config([rows.m * split.pieces], split.threads, SHARED_BYTES, dependent=dependent)
        function = driver.load_function(binary.image, binary.entry, index)
        driver.prefer_shared_memory(function, index)
        self._launch = Launcher(function, shape, [ctypes.addressof(self._arguments)], index).launch
        self._lock = threading.Lock()

    def __call__(
        self,
        stream: int,
        *,
        x: int,
        out: int,
        scales: int = 0,
        weight: int = 0,
        residual: int = 0,
        earlier: int = 0,
        sum: int = 0,
    ) -> None:
        with self._lock:
            _write_addresses(self._arguments, 0, x, residual, weight, out, scales, sum)
            self._arguments.earlier = earlier
            self._launch(stream)
