"""The tensor operations of MXFP8 and MXFP4."""

import torch
from torch import Tensor

from ..base import Quantized, WeightOnlyFormat
from .quantize import dequantize, dequantize_reference, quantize, read_shape


class MxFormat(WeightOnlyFormat):
    def quantize_weight(self, weight: Tensor) -> Quantized:
        return Quantized(*quantize(weight, self.op))

    def dequantize_reference(self, values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return dequantize_reference(values, scales, dtype)

    def dequantize(self, values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return dequantize(values, scales, dtype)

    def shape_of(self, values: Tensor, scales: Tensor) -> tuple[int, int]:
        return read_shape(values, scales)[1:]


FORMAT = MxFormat
