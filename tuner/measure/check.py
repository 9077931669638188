"""Whether an output is right: in norm against torch's own error, and element by element."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from dispatch.cuda import driver
from dispatch.cuda.launcher import Launcher, launch_config
from dispatch.cuda.nvrtc import Program
from tuning_tables import Op

from .operands import Matrices

ERROR_OVER_TORCH = 1.2
_DEVIATIONS = 12
_THREADS, _BLOCKS = 256, 2048


class Comparison(NamedTuple):
    error: float
    """Relative, in norm."""
    wrong: int
    """Elements that are further off than rounding and summation explain, NaN among them."""
    overrun: int
    """Elements written past the end of the output."""

    @classmethod
    def by_row_peak(cls, out: torch.Tensor, exact: torch.Tensor, stored: torch.dtype, fast: bool) -> "Comparison":
        """For a result of several steps, which was `stored` in that type. It overwrites both tensors."""
        off, size = out.sub_(exact).abs_(), exact.abs_()
        summing = 3e-2 if fast else 1e-2  # of a row's peak; it also covers the 16 bits between the steps
        allowed = 0.55 * torch.finfo(stored).eps * size + summing * size.amax(1, keepdim=True)
        return cls(float(off.norm() / size.norm()), off.numel() - int((off <= allowed).sum()), 0)

    def fault(self, torch_error: float, elements: int) -> str | None:
        """What is wrong with the output, or None. The norm of a few elements is itself uncertain."""
        if self.overrun:
            return f"it wrote {self.overrun} elements past the end of the output"
        if self.wrong:
            return f"{self.wrong} of {elements} elements are wrong"
        if not self.error <= ERROR_OVER_TORCH * torch_error * (1 + 4 / math.sqrt(elements)):
            return f"its error is {self.error:.5f}, and torch's {torch_error:.5f}"
        return None


def compare_program(arch: int) -> Program:
    return Program(Path(__file__).with_name("compare.cu").read_text(), "compare", f"sm_{arch}", {}, {})


class Checker:
    def __init__(self, index: int) -> None:
        binary = compare_program(driver.card(index).limits.arch).build()
        self._function, self._index = driver.load_function(binary.image, binary.entry, index), index
        self._totals = torch.zeros(4, dtype=torch.float64, device="cuda")

    def compare(self, case: Matrices, run: Callable[[], object], torch_error: float = 0.0) -> Comparison:
        """Fill D with NaN, call `run`, and compare. An element may be off in proportion to `torch_error`."""
        op, m, n, k = case.problem
        case.guarded_d.fill_(math.nan)
        self._totals.zero_()
        run()
        at_end = (None, None) if op.is_blockwise else (case.scale_a, case.scale_w)
        tensors = (case.guarded_d, case.sums, *at_end, self._totals)
        rounding = torch.finfo(case.guarded_d.dtype).eps / 2
        values = [
            *(ctypes.c_void_p(0 if tensor is None else tensor.data_ptr()) for tensor in tensors),
            *map(ctypes.c_int, (m, n, op.is_rowwise, op is Op.FP16)),
            ctypes.c_float(1.01 * rounding + 4 * torch_error * op.is_fast),
            ctypes.c_float(_DEVIATIONS * torch_error * math.sqrt(k)),
        ]
        across = -(-n // _THREADS)
        shape = launch_config([across, max(1, min(m + 1, _BLOCKS // across))], _THREADS)
        launcher = Launcher(self._function, shape, [ctypes.addressof(value) for value in values], self._index)
        launcher.launch(torch.cuda.current_stream().cuda_stream)
        error, size, wrong, overrun = self._totals.tolist()
        return Comparison(math.sqrt(error / size) if size else math.inf, int(wrong), int(overrun))


@cache
def checker_on(index: int) -> Checker:
    return Checker(index)
