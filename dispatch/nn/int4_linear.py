"""`Int4Linear`, the layer with int4 weights."""

from typing import Any, Self

import torch
from torch import Tensor

from tuning_tables.weight_formats import ATOM_K, ATOM_ROWS

from ..formats.int4 import packing
from ..formats.int4.packing import Int4Weight
from ..formats.int4.quantize import dequantize, quantize
from ..ops.dense.int4 import int4_linear
from .quantized import QuantizedLinear, cast_operands

_MARKER = "weight_scale_is_fp16"
"""The buffer that lets a state dict say what type the scales inside `weight` have."""


class Int4Linear(QuantizedLinear):
    """A linear layer whose `weight` is the packed tensor of an `Int4Weight`. Only input of its `dtype` can hit."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        group_size: int = 128,
        zero_points: bool = False,
    ) -> None:
        packing.check_dtype(scale_dtype := dtype or torch.bfloat16)
        packing.check_shape(out_features, in_features)
        super().__init__(in_features, out_features, bias, device, scale_dtype)
        self.op, self.scale_dtype = packing.OPS_BY_DTYPE[scale_dtype], scale_dtype
        self.dims = packing.grouping_dims(packing.stored_group_size(group_size, in_features), bool(zero_points))
        atom_bytes = self.op.weight_format.with_dims(self.dims).atom_bytes
        shape = (-(-in_features // ATOM_K), out_features // ATOM_ROWS, atom_bytes)
        self.register_buffer("weight", torch.zeros(shape, dtype=torch.uint8, device=device))
        self.register_buffer(_MARKER, self._marker(device))

    @classmethod
    def from_weight(cls, weight: Int4Weight, bias: Tensor | None = None) -> Self:
        """Return a layer that uses a packed weight, such as one from a checkpoint."""
        packing.check_weight(weight)
        size, zero_points = weight.group_size, weight.has_zero_points
        layer = cls(weight.k, weight.n, False, "meta", weight.dtype, group_size=size, zero_points=zero_points)
        layer.weight = weight.packed
        layer.register_buffer(_MARKER, layer._marker(weight.packed.device))
        layer.bias = bias if isinstance(bias, torch.nn.Parameter | None) else torch.nn.Parameter(bias, False)
        return layer

    @classmethod
    def from_linear(cls, source: torch.nn.Linear, *, group_size: int = 128, zero_points: bool = False) -> Self:
        """Return a quantised copy of a layer."""
        return cls.from_weight(quantize(source.weight, group_size, zero_points=zero_points), source.bias)

    def forward(self, input: Tensor) -> Tensor:
        return _forward(input, self.weight, self.in_features, self.scale_dtype, self.bias)

    def dequantize_state(self, buffers: dict[str, Tensor]) -> Tensor:
        return dequantize(Int4Weight(buffers["weight"], self.in_features, self.scale_dtype), torch.float32)

    def _marker(self, device: Any) -> Tensor:
        return torch.tensor([self.scale_dtype == torch.float16], dtype=torch.uint8, device=device)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Load a checkpoint, unless its weight's bytes would mean something else in this layer."""
        weight, marker = state.get(f"{prefix}weight"), state.get(prefix + _MARKER)
        if weight is not None and weight.dtype != torch.uint8:
            rest[-1].append(f"{prefix}weight is {weight.dtype}; quantise it with Int4Linear.from_linear")
        elif marker is not None and not marker.is_meta and bool(marker) != (self.scale_dtype == torch.float16):
            rest[-1].append(f"the scales in {prefix}weight are not {self.scale_dtype}, as this layer's are")
        else:
            super()._load_from_state_dict(state, prefix, *rest)


def _forward(input: Tensor, packed: Tensor, k: int, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    input, bias = cast_operands(input, bias)
    return int4_linear(input, Int4Weight(packed, k, dtype), bias)


torch.fx.wrap("_forward")
