"""Rounding a fallback's intermediate values as a kernel does, but without overflow.

The tuner allows a kernel only a little more error than the fallback has, so the fallback must not be more exact.
"""

import torch
from torch import Tensor


def rounded_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to `dtype`. For fp16 the result is held in fp32, and values beyond fp16's range stay as they are."""
    if dtype != torch.float16:
        return values.to(dtype)
    narrow = values.half()
    return torch.where(narrow.isinf(), values.float(), narrow.float())
