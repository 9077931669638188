"""The tensor operations of int4. A weight's `values` are its packed tensor, which holds its scales too."""

import torch
from torch import Generator, Tensor

from tuning_tables.weight_formats import ATOM_K, ATOM_ROWS

from ..base import ALL_ROWS, Quantized, TensorFormat, random_rows
from .packing import Int4Weight
from .quantize import dequantize, dequantize_reference, quantize


class Int4Format(TensorFormat):
    def quantize_weight(self, weight: Tensor) -> Quantized:
        groups = self.weight_format.groups
        assert groups
        return Quantized(quantize(weight, groups.size, zero_points=bool(groups.zero_point), dtype=self.input_dtype)[0])

    def random_weight(self, n: int, k: int, generator: Generator) -> Quantized:
        return self.quantize_weight(random_rows(n, k, self.input_dtype, generator))

    def weight_reference(self, weight: Quantized, rows: slice = ALL_ROWS, scaled: bool = True) -> Tensor:
        first, end, _ = rows.indices(weight.values.shape[1] * ATOM_ROWS)
        atoms = weight.values[:, first // ATOM_ROWS : -(-end // ATOM_ROWS)]
        return dequantize_reference(Int4Weight(atoms, len(atoms) * ATOM_K, self.input_dtype))[: end - first].double()

    def torch_gemm(self, input: Quantized, weight: Quantized, out: Tensor) -> Tensor:
        plain = dequantize(Int4Weight(weight.values, input.values.shape[1], self.input_dtype))
        return torch.mm(input.values, plain.t(), out=out)


FORMAT = Int4Format
