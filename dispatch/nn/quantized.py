"""What the quantised layers share."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor


class QuantizedLinear(torch.nn.Module):
    """Its buffers keep their dtypes when a model is cast, as by `model.to(torch.bfloat16)`. Only the bias follows."""

    weight: Tensor
    bias: torch.nn.Parameter | None

    def __init__(self, in_features: int, out_features: int, bias: bool, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        zeros = torch.zeros(out_features, device=device, dtype=dtype or torch.bfloat16)
        self.register_parameter("bias", torch.nn.Parameter(zeros, requires_grad=False) if bias else None)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Casts leave integers alone, so the buffers pass through as integers of their own width.
        dtypes = {name: buffer.dtype for name, buffer in self._buffers.items() if buffer is not None}
        try:
            for name, dtype in dtypes.items():
                setattr(self, name, getattr(self, name).view(torch.uint8 if dtype.itemsize == 1 else torch.int32))
            super()._apply(fn, recurse)
        finally:
            for name, dtype in dtypes.items():
                setattr(self, name, getattr(self, name).view(dtype))
        return self
