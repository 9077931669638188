"""Judging an output against float64: in norm against the baseline's own error, and element by element."""

import math
from abc import abstractmethod
from functools import cached_property
from typing import NamedTuple

import torch

from .base import Capture, Case, Gemm, Verdict

ERROR_OVER_TORCH = 1.2


class Comparison(NamedTuple):
    """How far an output is from its float64 reference."""

    error: float
    """The relative error, in norm."""
    wrong: int
    """How many elements are NaN, or further off than rounding and the order of summation explain."""
    overrun: int
    """How many elements were written past the end of the output."""

    @classmethod
    def by_row_peak(cls, out: torch.Tensor, exact: torch.Tensor, stored: torch.dtype, fast: bool) -> "Comparison":
        """Compare a fused op's output, of dtype `stored`, allowing a share of each row's peak. Both tensors change."""
        off, size = out.sub_(exact).abs_(), exact.abs_()
        accumulation = 3e-2 if fast else 1e-2  # this also covers the 16-bit rounding between the steps
        allowed = 0.55 * torch.finfo(stored).eps * size + accumulation * size.amax(1, keepdim=True)
        return cls(float(off.norm() / size.norm()), off.numel() - int((off <= allowed).sum()), 0)

    def fault(self, torch_error: float, elements: int) -> str | None:
        """Return what is wrong with the output, or None. The limit on the norm is looser for few `elements`."""
        if self.overrun:
            return f"it wrote {self.overrun} elements past the end of the output"
        if self.wrong:
            return f"{self.wrong} of {elements} elements are wrong"
        if not self.error <= ERROR_OVER_TORCH * torch_error * (1 + 4 / math.sqrt(elements)):
            return f"its error is {self.error:.5f}, and torch's {torch_error:.5f}"
        return None


class SingleOutputCase(Case):
    """A case that is checked by one run on its first step, whose output is compared with float64."""

    @abstractmethod
    def compare(self, gemm: Gemm, torch_error: float) -> Comparison:
        """Run a contender, and compare its output. `torch_error` is 0 while the baseline itself is compared."""

    @cached_property
    def torch_error(self) -> float:
        return self.compare(self.torch_gemm(), 0.0).error

    def check(self, gemm: Gemm, capture: Capture) -> Verdict:
        comparison = self.compare(gemm, self.torch_error)
        return Verdict(comparison.error, comparison.fault(self.torch_error, self.problem.m * self.problem.output_width))
