"""Building and launching `dequantize.cu`, which an MX miss runs before torch's GEMM."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path

from tuning_tables import GemmDispatchError, Op

from ...cuda import driver
from ...cuda.launcher import Launcher, ceil_div, launch_config
from ...cuda.nvrtc import Program, read_sources, shared_headers
from ...logs import warn_once

_OLDEST_ARCH = 80
_THREADS = 256


@cache
def program(op: Op, half: bool, arch: int) -> Program:
    """Return the kernel that dequantises an op's weights to bf16, or with `half` to fp16."""
    source = read_sources(Path(__file__).parent)["dequantize.cu"]
    macros = {"ELEMENT_BITS": op.weight_format.weight.bits, "FP16": half}
    return Program(source, "gemm_dispatch_mx_dequantize", f"sm_{arch}", macros, shared_headers())


def warmup_programs(op: Op, arch: int) -> list[Program]:
    """Return the kernel that a miss with bf16 input runs, if this architecture can run it."""
    return [program(op, False, arch)] if arch >= _OLDEST_ARCH else []


@lru_cache(8192)
def dequantizer(op: Op, half: bool, index: int, elements: int) -> Callable[[int, int, int, int], None] | None:
    """Return a launch for a weight with this many elements on GPU `index`, or None if torch must do the work.

    The launch takes the addresses of the elements, the output and the scales, and then the raw stream.
    """
    if (function := _function(op, half, index)) is None:
        return None
    values = (ctypes.c_int64 * 4)(0, 0, 0, elements // 8)
    shape = launch_config([ceil_div(elements // 8, _THREADS)], _THREADS)
    launcher = Launcher(function, shape, [ctypes.addressof(values) + 8 * at for at in range(4)], index)
    lock = threading.Lock()

    def launch(source: int, out: int, scales: int, stream: int) -> None:
        with lock:
            values[0], values[1], values[2] = source, out, scales
            launcher.launch(stream)

    return launch


@cache
def _function(op: Op, half: bool, index: int) -> object | None:
    try:
        if (arch := driver.gpu(index).limits.arch) < _OLDEST_ARCH:
            return None
        binary = program(op, half, arch).build()
        function: object = driver.load_function(binary.image, binary.entry, index)
    except GemmDispatchError as error:
        warn_once(f"the MX dequantise kernel cannot be used, so torch does its work: {error}")
        return None
    return function
