"""`MxLinear`, the layer with MXFP8 or MXFP4 weights."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from tuning_tables import InputError, Op, parse_op
from tuning_tables.weight_formats import MX_BLOCK

from ..formats.mx.quantize import dequantize, quantize
from ..ops.dense.weight_only import mx_linear
from .quantized import QuantizedLinear, cast_operands

_SAME_BITS = {Op.MXFP8: torch.float8_e4m3fn, Op.MXFP4: torch.float4_e2m1fn_x2}


class MxLinear(QuantizedLinear):
    """A linear layer whose `weight` and `weight_scale` are as `dispatch.mx.quantize` makes them. Inputs stay bf16."""

    weight_scale: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        format: Op | str = "mxfp4",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.op = parse_op(format)
        if not self.op.is_mx or in_features % MX_BLOCK:
            raise InputError(f"an MX layer is mxfp8 or mxfp4, and its in_features is a multiple of {MX_BLOCK}")
        stored = torch.float8_e4m3fn if self.op is Op.MXFP8 else torch.uint8
        zeros = partial(torch.zeros, out_features, device=device)
        self.register_buffer("weight", zeros(self.op.weight_bytes(in_features), dtype=stored))
        self.register_buffer("weight_scale", zeros(in_features // MX_BLOCK, dtype=torch.uint8))

    @classmethod
    def from_linear(cls, source: torch.nn.Linear, *, format: Op | str = "mxfp4") -> Self:
        """Return a quantised copy of a layer."""
        layer = cls(source.in_features, source.out_features, False, "meta", format=format)
        layer.weight, layer.weight_scale = quantize(source.weight, format)
        layer.bias = source.bias
        return layer

    def forward(self, input: Tensor) -> Tensor:
        return _forward(input, self.weight, self.weight_scale, self.bias)

    def dequantize_state(self, buffers: dict[str, Tensor]) -> Tensor:
        return dequantize(buffers["weight"], buffers["weight_scale"], torch.float32)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Load a checkpoint. Tensors in torch's own MX dtypes are reinterpreted, since a copy would convert them."""
        for name, alike in (("weight", _SAME_BITS[self.op]), ("weight_scale", torch.float8_e8m0fnu)):
            if (tensor := state.get(prefix + name)) is not None:
                if tensor.dtype not in (torch.uint8, alike):
                    rest[-1].append(f"{prefix}{name} is {tensor.dtype}; quantise it with MxLinear.from_linear")
                    return
                state[prefix + name] = tensor.view(getattr(self, name).dtype)
        super()._load_from_state_dict(state, prefix, *rest)


def _forward(input: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    input, bias = cast_operands(input, bias)
    return mx_linear(input, weight, scales, bias)


torch.fx.wrap("_forward")
