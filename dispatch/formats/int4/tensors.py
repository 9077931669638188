"""The tensor operations of int4. A weight's `values` are its codes, and its `scales` have any offsets after them."""

from typing import cast

import torch
from torch import Generator, Tensor

from ..base import ALL_ROWS, Quantized, TensorFormat, random_rows
from . import marlin
from .packing import Int4Weight, to_marlin
from .quantize import dequantize, dequantize_reference, quantize


def as_int4_weight(weight: Quantized) -> Int4Weight:
    """Return an `Int4Weight` that views a weight from `Int4Format`, whose scales are [1 or 2, groups, N].

    Marlin's zero points fill only the start of the second matrix.
    """
    assert weight.scales is not None
    viewed = Int4Weight(weight.values, *weight.scales.unbind())
    if viewed.offsets is None or not viewed.is_marlin:
        return viewed
    groups, width = len(viewed.scales), viewed.n // marlin.PER_WORD
    return viewed._replace(offsets=viewed.offsets.view(torch.int32).as_strided((groups, width), (width, 1)))


class Int4Format(TensorFormat):
    def quantize_weight(self, weight: Tensor) -> Quantized:
        groups, size = self.weight_format.groups, self.weight_format.group_size_for(weight.shape[1])
        assert groups
        packed = quantize(weight, size, zero_points=bool(groups.zero_point), dtype=self.input_dtype)
        codes, scales, offsets = to_marlin(packed) if self.weight_format.marlin else packed
        stored = Quantized(codes, torch.stack([scales] * (1 + packed.has_zero_points)))
        if offsets is not None:
            cast(Tensor, as_int4_weight(stored).offsets).copy_(offsets)
        return stored

    def random_weight(self, n: int, k: int, generator: Generator) -> Quantized:
        return self.quantize_weight(random_rows(n, k, self.input_dtype, generator))

    def weight_reference(self, weight: Quantized, rows: slice = ALL_ROWS, scaled: bool = True) -> Tensor:
        packed, atom_rows = as_int4_weight(weight), self.weight_format.n_multiple
        first, end, _ = rows.indices(packed.n)
        edges = (first, end + -end % atom_rows)
        pieces = (
            each[:, slice(*(at * each.shape[1] // packed.n for at in edges))] for each in packed if each is not None
        )
        return dequantize_reference(Int4Weight(*pieces))[: end - first].double()

    def torch_gemm(self, input: Quantized, weight: Quantized, out: Tensor) -> Tensor:
        return torch.mm(input.values, dequantize(as_int4_weight(weight)).t(), out=out)


FORMAT = Int4Format
