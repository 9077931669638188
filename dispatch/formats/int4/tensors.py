"""The tensor operations of int4. A weight's `values` are its codes, and its `scales` have any offsets after them."""

import torch
from torch import Generator, Tensor

from tuning_tables.weight_formats import ATOM_ROWS

from ..base import ALL_ROWS, Quantized, TensorFormat, random_rows
from .packing import WORDS_PER_ROW, Int4Weight
from .quantize import dequantize, dequantize_reference, quantize


def as_int4_weight(weight: Quantized) -> Int4Weight:
    """Return an `Int4Weight` that views a weight from `Int4Format`, whose scales are [1 or 2, groups, N]."""
    assert weight.scales is not None
    return Int4Weight(weight.values, *weight.scales.unbind())


class Int4Format(TensorFormat):
    def quantize_weight(self, weight: Tensor) -> Quantized:
        groups, size = self.weight_format.groups, self.weight_format.group_size_for(weight.shape[1])
        assert groups
        codes, *of_groups = quantize(weight, size, zero_points=bool(groups.zero_point), dtype=self.input_dtype)
        return Quantized(codes, torch.stack([each for each in of_groups if each is not None]))

    def random_weight(self, n: int, k: int, generator: Generator) -> Quantized:
        return self.quantize_weight(random_rows(n, k, self.input_dtype, generator))

    def weight_reference(self, weight: Quantized, rows: slice = ALL_ROWS, scaled: bool = True) -> Tensor:
        assert weight.scales is not None
        first, end, _ = rows.indices(weight.scales.shape[-1])
        whole = end + -end % ATOM_ROWS
        codes, scales = weight.values[:, first * WORDS_PER_ROW : whole * WORDS_PER_ROW], weight.scales[..., first:whole]
        return dequantize_reference(as_int4_weight(Quantized(codes, scales)))[: end - first].double()

    def torch_gemm(self, input: Quantized, weight: Quantized, out: Tensor) -> Tensor:
        return torch.mm(input.values, dequantize(as_int4_weight(weight)).t(), out=out)


FORMAT = Int4Format
