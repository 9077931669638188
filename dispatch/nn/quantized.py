"""The base class of the quantised layers."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from tuning_tables.keys import Dims, dims_text

from .saving import adapt_save_pretrained


class QuantizedLinear(torch.nn.Module):
    """A linear layer with a quantised weight. Casting the model, as by `.to(torch.bfloat16)`, casts only its bias.

    A subclass has an `op`, which its GEMM is looked up under.
    """

    weight: Tensor
    bias: torch.nn.Parameter | None
    dims: Dims = ()
    """The further dimensions of its weight's key."""

    def __init__(self, in_features: int, out_features: int, bias: bool, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        zeros = torch.zeros(out_features, device=device, dtype=dtype or torch.bfloat16)
        self.register_parameter("bias", torch.nn.Parameter(zeros, requires_grad=False) if bias else None)
        adapt_save_pretrained(QuantizedLinear)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        adapt_save_pretrained(QuantizedLinear)

    def dequantize_state(self, buffers: dict[str, Tensor]) -> Tensor:
        """Return the fp32 weight that these values of the layer's buffers stand for."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, op={self.op}{dims_text(self.dims)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = {id(buffer) for buffer in self._buffers.values()}

        def keeping_dtypes(tensor: Tensor) -> Tensor:
            if id(tensor) not in buffers:
                return fn(tensor)
            # Casts leave integers alone, so a buffer passes as integers of its own width. Only `type` casts those.
            bits = tensor.view(torch.uint8 if tensor.dtype.itemsize == 1 else torch.int32)
            changed = fn(bits)
            return changed.view(tensor.dtype) if changed.dtype == bits.dtype else tensor.to(changed.device)

        super()._apply(keeping_dtypes, recurse)
        return self


def cast_operands(input: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the input in the dtype that autocast wants, and the bias in the input's dtype."""
    if not input.is_floating_point() or input.dtype.itemsize < 2:
        raise RuntimeError(
            f"a quantised layer takes floating point of 16 bits or more, not {input.dtype}. If the model casts the "
            "input to the weight's dtype, leave this layer out with patch(..., skip=[...])"
        )
    if (kind := input.device.type) != "meta" and torch.is_autocast_enabled(kind):
        input = input.to(torch.get_autocast_dtype(kind))
    return input, None if bias is None else bias.to(input.dtype)
