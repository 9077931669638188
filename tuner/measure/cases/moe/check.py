"""Checking an MoE layer's output: in norm against the fallback's error, and token by token."""

import math

import torch
from torch import Tensor

from ..base import Verdict
from ..comparison import ERROR_OVER_TORCH, Comparison

_DEVIATIONS = 16
_UNEVENNESS = 8
"""A few large gated values carry most of a token's error, so it varies as if it had this many times fewer terms."""


class Reference:
    """The float64 outputs of one walk's tokens, and the fallback's error on them."""

    def __init__(self, exact: Tensor, fallback: Tensor, terms: int) -> None:
        """`terms` is the least number of products that are added up for one output element."""
        self._exact = exact.float()
        sizes, errors = self._exact.norm(dim=1), (fallback - self._exact).norm(dim=1)
        self._size = float(sizes.norm()) or 1.0
        self.fallback_error = float(errors.norm()) / self._size
        terms = max(1, terms // _UNEVENNESS)
        self._terms = terms * max(1, int(sizes.count_nonzero()))
        self._usual = torch.maximum(errors, self.fallback_error * sizes)
        self._token_limits = ERROR_OVER_TORCH * (1 + 5 / math.sqrt(terms)) * self._usual

    def judge(self, guarded: Tensor) -> Verdict:
        """Check outputs of shape [draws, M + 1, width] that began as NaN. Each draw's last row must still be NaN."""
        apart = (guarded[:, :-1].flatten(0, 1) - self._exact).abs_()
        errors, width = apart.norm(dim=1), apart.shape[1]
        apart -= torch.finfo(guarded.dtype).eps * self._exact.abs()  # rounding, which grows with the element
        wrong = apart.numel() - int((apart <= _DEVIATIONS / math.sqrt(width) * self._usual[:, None]).sum())
        error, overrun = float(errors.norm()) / self._size, int((~guarded[:, -1].isnan()).sum())
        if wrong and not overrun:
            return Verdict(error, f"{wrong} of {apart.numel()} elements are wrong")
        fault = Comparison(error, wrong, overrun).fault(self.fallback_error, self._terms)
        if not fault and (tokens := int((errors > self._token_limits).sum())):
            fault = f"{tokens} of {len(errors)} tokens are wrong"
        return Verdict(error, fault)
