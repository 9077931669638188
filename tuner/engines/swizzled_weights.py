"""Random values for gpt-oss's MXFP4 experts, which the engines keep swizzled, and often outside their parameters.

Each kernel's swizzle only reorders bits, and every byte holds valid codes. So random bytes need no knowledge of it.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CODES_RMS = 2.926
"""The RMS of the 16 e2m1 values."""
_EXPONENT_BIAS = 127
_MARLIN_DTYPES = (torch.int32, torch.float8_e8m0fnu)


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
    """Yield a layer's MXFP4 weights, if they are tensors of OpenAI's Triton kernels or repacked for Marlin."""
    method = getattr(layer, "quant_method", None)
    for prefix in ("w13_", "w2_"):
        weight, scales = (getattr(layer, prefix + name, None) for name in ("weight", "weight_scale"))
        if precision := getattr(method, f"{prefix}precision_config", None):
            wrapped = (
                getattr(method, f"{prefix}weight_triton_tensor", None),
                getattr(layer, f"{prefix}weight_triton", None),
            )
            elements: Any = next(filter(None, wrapped), weight)
            exponents = getattr(precision, "b_mx_scale", None) or precision.weight_scale
            yield SwizzledWeight(prefix, elements.storage.data, exponents.storage.data)
        elif weight is not None and scales is not None and (weight.dtype, scales.dtype) == _MARLIN_DTYPES:
            yield SwizzledWeight(prefix, weight.data.view(torch.uint8), scales.data.view(torch.uint8))
