"""`Int4Linear`, the layer with int4 weights."""

from typing import Any, Self

import torch
from torch import Tensor

from tuning_tables.weight_formats import ATOM_K

from ..formats.int4 import packing
from ..formats.int4.packing import Int4Weight
from ..formats.int4.quantize import dequantize, quantize
from ..ops.dense.int4 import int4_linear
from .quantized import QuantizedLinear, cast_operands

_BUFFERS = ("weight", "weight_scale", "weight_offset")
"""The names of an `Int4Weight`'s codes, scales and offsets in a layer."""


class Int4Linear(QuantizedLinear):
    """A linear layer whose buffers are the tensors of an `Int4Weight`. Only input of its `dtype` can hit."""

    weight_scale: Tensor
    weight_offset: Tensor | None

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
        size = packing.stored_group_size(group_size, in_features)
        self.op, self.dims = packing.OPS_BY_DTYPE[scale_dtype], packing.grouping_dims(size, bool(zero_points))
        shape = (in_features // ATOM_K, packing.WORDS_PER_ROW * out_features)
        codes = torch.zeros(shape, dtype=torch.int32, device=device)
        scales = torch.zeros(in_features // size, out_features, dtype=scale_dtype, device=device)
        self._set_weight(Int4Weight(codes, scales, torch.zeros_like(scales) if zero_points else None))

    @classmethod
    def from_weight(cls, weight: Int4Weight, bias: Tensor | None = None) -> Self:
        """Return a layer that uses a packed weight, such as one from a checkpoint."""
        packing.check_weight(weight)
        size, zero_points = weight.group_size, weight.has_zero_points
        layer = cls(weight.k, weight.n, False, "meta", weight.dtype, group_size=size, zero_points=zero_points)
        layer.op = weight.op
        layer._set_weight(weight)
        layer.bias = bias if isinstance(bias, torch.nn.Parameter | None) else torch.nn.Parameter(bias, False)
        return layer

    @classmethod
    def from_linear(cls, source: torch.nn.Linear, *, group_size: int = 128, zero_points: bool = False) -> Self:
        """Return a quantised copy of a layer."""
        return cls.from_weight(quantize(source.weight, group_size, zero_points=zero_points), source.bias)

    def forward(self, input: Tensor) -> Tensor:
        return _forward(input, self.weight, self.weight_scale, self.weight_offset, self.bias)

    def dequantize_state(self, buffers: dict[str, Tensor]) -> Tensor:
        return dequantize(Int4Weight(*(buffers[name] for name in _BUFFERS if name in buffers)), torch.float32)

    def _set_weight(self, weight: Int4Weight) -> None:
        for name, tensor in zip(_BUFFERS, weight, strict=True):
            self.register_buffer(name, tensor)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Load a checkpoint, unless its tensors would stand for another weight in this layer."""
        codes, scales, offsets = (state.get(prefix + name) for name in _BUFFERS)
        if codes is not None and codes.dtype != torch.int32:
            rest[-1].append(f"{prefix}weight is {codes.dtype}; quantise it with Int4Linear.from_linear")
        elif scales is not None and scales.dtype != self.weight_scale.dtype:
            rest[-1].append(f"{prefix}weight_scale is not {self.weight_scale.dtype}, as this layer's scales are")
        elif offsets is not None and self.weight_offset is None:
            rest[-1].append(f"{prefix}weight_offset needs a layer with zero_points=True")
        else:
            super()._load_from_state_dict(state, prefix, *rest)


def _forward(input: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None) -> Tensor:
    input, bias = cast_operands(input, bias)
    return int4_linear(input, Int4Weight(codes, scales, offsets), bias)


torch.fx.wrap("_forward")
