"""Building and launching `convert.cu`."""

import ctypes
import threading
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from pathlib import Path

from tuning_tables import GemmDispatchError, Op

from ...cuda import driver
from ...cuda.launcher import Launcher, launch_config
from ...cuda.nvrtc import Program, shared_headers
from ...logs import warn_once


class Mode(IntEnum):
    PER_TOKEN = 0
    STATIC = 1
    PER_GROUP = 2
    FROM_MXFP8 = 3
    FROM_MXFP4 = 4

    def runs_on(self, arch: int) -> bool:
        return arch >= (80 if self >= Mode.FROM_MXFP8 else 89)


def modes_of(op: Op) -> tuple[Mode, ...]:
    own = {Op.FP8_BLOCK: Mode.PER_GROUP, Op.MXFP8: Mode.FROM_MXFP8, Op.MXFP4: Mode.FROM_MXFP4}
    return (own[op],) if op in own else (Mode.PER_TOKEN, Mode.STATIC) if op.is_fp8 else ()


Conversion = Callable[[int, int, int, int], None]
"""Takes the addresses of the input, the output and the scales, then the raw stream."""


def program(mode: Mode, half: bool, arch: int) -> Program:
    source = Path(__file__).with_name("convert.cu").read_text()
    return Program(source, "gemm_dispatch_convert", f"sm_{arch}", {"MODE": mode, "FP16": half}, shared_headers())


@lru_cache(8192)
def conversion(mode: Mode, half: bool, index: int, rows: int, steps: int, stride: int = 0) -> Conversion | None:
    """For rows of `steps` times 8 elements. None where the kernel cannot run, so that torch must do the work."""
    if (function := _function(mode, half, index)) is None:
        return None
    if mode >= Mode.FROM_MXFP8:
        steps *= rows
        shape = launch_config([-(-steps // 256)], 256)
    else:  # few rows want every load in flight at once, and many rows want small blocks
        threads = min(1024 if rows <= 256 else 256, -(-steps // 32) * 32)
        shape = launch_config([rows], threads, dependent=driver.gpu(index).limits.arch >= 90)
    values = (ctypes.c_int64 * 5)(0, 0, 0, steps, stride)
    launcher = Launcher(function, shape, [ctypes.addressof(values) + 8 * at for at in range(5)], index)
    lock = threading.Lock()

    def launch(source: int, out: int, scales: int, stream: int) -> None:
        with lock:
            values[0], values[1], values[2] = source, out, scales
            launcher.launch(stream)

    return launch


@lru_cache(256)
def _function(mode: Mode, half: bool, index: int) -> object | None:
    try:
        if not mode.runs_on(arch := driver.gpu(index).limits.arch):
            return None
        binary = program(mode, half, arch).build()
        function: object = driver.load_function(binary.image, binary.entry, index)
    except GemmDispatchError as error:
        warn_once(f"a conversion kernel cannot be used, so torch does its work: {error}")
        return None
    return function
