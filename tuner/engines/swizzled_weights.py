"""Random values for gpt-oss's MXFP4 experts, which vLLM keeps swizzled and outside the model's parameters.

The swizzle only reorders bits, and every byte holds valid codes. So random bytes need no knowledge of that order.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_CODES_RMS = 2.926
"""The RMS of the 16 e2m1 values."""
_EXPONENT_BIAS = 127


class SwizzledWeight(NamedTuple):
    """The bytes of one GEMM of a layer of experts."""

    prefix: str
    """`w13_` or `w2_`."""
    elements: Tensor
    exponents: Tensor

    def fill(self, size: float, generator: torch.Generator) -> None:
        """Fill the weight so that its values have a mean of zero, and a standard deviation near `size`."""
        self.elements.random_(generator=generator)
        lower = _EXPONENT_BIAS + math.floor(math.log2(size / _CODES_RMS))
        self.exponents.random_(lower, lower + 2, generator=generator)

    def multiply(self, factor: float) -> None:
        """Multiply the weight in place by a power of two: the nearest to `factor` that is at least as far from 1."""
        shift = math.log2(factor)
        self.exponents.copy_(self.exponents.int() + int(math.copysign(math.ceil(abs(shift)), shift)))


def swizzled_weights(layer: torch.nn.Module) -> Iterator[SwizzledWeight]:
    """Yield a layer's weights if they are tensors of OpenAI's Triton kernels."""
    for prefix in ("w13_", "w2_"):
        if precision := getattr(getattr(layer, "quant_method", None), f"{prefix}precision_config", None):
            weight = getattr(layer, f"{prefix}weight_triton", None) or getattr(layer, f"{prefix}weight")
            yield SwizzledWeight(prefix, weight.storage.data, precision.weight_scale.storage.data)
