"""Launching a format's dequantise kernel, which a miss runs before torch's GEMM."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache, lru_cache

from tuning_tables import GemmDispatchError, Op

from ..cuda import driver
from ..cuda.launcher import Launcher, ceil_div, launch_config
from ..cuda.nvrtc import Program
from ..logs import warn_once

OLDEST_ARCH = 80
_THREADS = 256

ProgramMaker = Callable[[Op, bool, int], Program]
"""Returns the kernel for an op, for fp16 output or else bf16, and for a GPU architecture."""


@lru_cache(8192)
def dequantizer(
    program: ProgramMaker, op: Op, half: bool, index: int, tensors: int, vectors: int, *sizes: int
) -> Callable[..., None] | None:
    """Return a launch on GPU `index` with a thread for each of `vectors`, or None if torch must do the work.

    The kernel's arguments have 64 bits each: the addresses of `tensors` tensors, `vectors`, and then `sizes`.
    The launch takes the raw stream and those addresses.
    """
    if (function := _function(program, op, half, index)) is None:
        return None
    arguments = (*[0] * tensors, vectors, *sizes)
    values = (ctypes.c_int64 * len(arguments))(*arguments)
    shape = launch_config([ceil_div(vectors, _THREADS)], _THREADS)
    launcher = Launcher(function, shape, [ctypes.addressof(values) + 8 * at for at in range(len(values))], index)
    lock = threading.Lock()

    def launch(stream: int, *addresses: int) -> None:
        with lock:
            values[:tensors] = list(addresses)
            launcher.launch(stream)

    return launch


@cache
def _function(program: ProgramMaker, op: Op, half: bool, index: int) -> object | None:
    try:
        if (arch := driver.gpu(index).limits.arch) < OLDEST_ARCH:
            return None
        binary = program(op, half, arch).build()
        function: object = driver.load_function(binary.image, binary.entry, index)
    except GemmDispatchError as error:
        warn_once(f"the {op.weight_format.title} dequantise kernel cannot be used, so torch does its work: {error}")
        return None
    return function
