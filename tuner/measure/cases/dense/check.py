"""Comparing a dense GEMM's output with its reference on the GPU, in one pass."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from dispatch.cuda import driver
from dispatch.cuda.launcher import Launcher, launch_config
from dispatch.cuda.nvrtc import Program

from ..comparison import Comparison
from .tensors import DenseTensors

_DEVIATIONS = 12
_THREADS, _BLOCKS = 256, 2048


def compare_program(arch: int) -> Program:
    return Program(Path(__file__).with_name("compare.cu").read_text(), "compare", f"sm_{arch}", {}, {})


class Checker:
    """The comparison kernel, loaded on one GPU."""

    def __init__(self, index: int) -> None:
        binary = compare_program(driver.gpu(index).limits.arch).build()
        self._function, self._index = driver.load_function(binary.image, binary.entry, index), index
        self._totals = torch.zeros(4, dtype=torch.float64, device="cuda")

    def compare(self, case: DenseTensors, run: Callable[[], object], torch_error: float = 0.0) -> Comparison:
        """Fill D with NaN, call `run`, and compare. An element may be off in proportion to `torch_error`."""
        op, m, n, k = case.problem
        case.guarded_d.fill_(math.nan)
        self._totals.zero_()
        run()
        tensors = (case.guarded_d, case.accumulator, *(case.final_scales() or (None, None)), self._totals)
        rounding = torch.finfo(case.guarded_d.dtype).eps / 2
        values = [
            *(ctypes.c_void_p(0 if tensor is None else tensor.data_ptr()) for tensor in tensors),
            *map(ctypes.c_int, (m, n, op.is_rowwise, case.d.dtype is torch.float16)),
            ctypes.c_float(1.01 * rounding + 4 * torch_error * op.is_fast),
            ctypes.c_float(_DEVIATIONS * torch_error * math.sqrt(k)),
        ]
        across = -(-n // _THREADS)
        shape = launch_config([across, max(1, min(m + 1, _BLOCKS // across))], _THREADS)
        launcher = Launcher(self._function, shape, [ctypes.addressof(value) for value in values], self._index)
        launcher.launch(torch.cuda.current_stream().cuda_stream)
        error, size, wrong, overrun = self._totals.tolist()
        return Comparison(math.sqrt(error / size) if size else math.inf, int(wrong), int(overrun))


checker_on = cache(Checker)
