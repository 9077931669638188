"""The tensor operations of MXFP8 and MXFP4."""

from torch import Tensor

from ..base import Quantized, WeightOnlyFormat
from .quantize import dequantize, dequantize_reference, quantize, read_shape


class MxFormat(WeightOnlyFormat):
    dequantize = staticmethod(dequantize)
    dequantize_reference = staticmethod(dequantize_reference)

    def quantize_weight(self, weight: Tensor) -> Quantized:
        return Quantized(*quantize(weight, self.op))

    def shape_of(self, values: Tensor, scales: Tensor) -> tuple[int, int]:
        return read_shape(values, scales)[1:]


FORMAT = MxFormat
