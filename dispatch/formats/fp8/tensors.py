"""The tensor operations of FP8.

Per-tensor scales have no dimensions, and row-wise scales are [rows, 1]. Block scales are [M, K / 128] for activations
and [N / 128, K / 128] for weights.
"""

import torch
from torch import Generator, Tensor

from tuning_tables.weight_formats import SCALE_BLOCK, SCALE_PADDING

from ...cuda.launcher import ceil_div
from ..base import ALL_ROWS, Quantized, TensorFormat, random_matrix, random_scales
from .fallback import adapted_scaled_mm
from .quantize import quantize_weight
from .scales import spread_groups


class Fp8Format(TensorFormat):
    def quantize_weight(self, weight: Tensor) -> Quantized:
        return Quantized(*quantize_weight(weight, self.op.weight_format.scaling))

    def random_weight(self, n: int, k: int, generator: Generator) -> Quantized:
        return self._random(n, k, SCALE_BLOCK, 1.7, generator)

    def random_input(self, m: int, k: int, generator: Generator) -> Quantized:
        return self._random(m, k, 1, 0.3, generator)

    def first_rows(self, input: Quantized, m: int) -> Quantized:
        scales = _scales(input)[:m] if _scales(input).dim() else _scales(input)
        if self.op.is_blockwise:  # token-fastest, with M padded
            scales = scales.new_empty_strided(scales.shape, (1, m + -m % SCALE_PADDING)).copy_(scales)
        return Quantized(input.values[:m], scales)

    def weight_reference(self, weight: Quantized, rows: slice = ALL_ROWS, scaled: bool = True) -> Tensor:
        if self.op.is_blockwise:
            weight = weight._replace(scales=_scales(weight).repeat_interleave(SCALE_BLOCK, 0)[: len(weight.values)])
        return self.input_reference(weight, rows, scaled)

    def input_reference(self, input: Quantized, rows: slice = ALL_ROWS, scaled: bool = True) -> Tensor:
        values, scales = input.values[rows].double(), _scales(input)
        if self.op.is_blockwise:
            return values.mul_(spread_groups(scales[rows], values))
        return values.mul_(scales[rows] if scales.dim() else scales) if scaled else values

    def torch_gemm(self, input: Quantized, weight: Quantized, out: Tensor) -> Tensor:
        scale_b = _scales(weight).view(1, -1) if self.op.is_rowwise else _scales(weight).t()
        operands = (input.values, weight.values.t(), _scales(input), scale_b)
        if self.op.is_blockwise or not out.is_cuda:  # torch needs some sizes padded, and lacks some forms on the CPU
            return adapted_scaled_mm(self.op, operands, None, None, out.dtype, False, out)
        return torch._scaled_mm(*operands, out_dtype=out.dtype, use_fast_accum=self.op.is_fast, out=out)

    def _random(self, rows: int, k: int, block_rows: int, size: float, generator: Generator) -> Quantized:
        blocks = (ceil_div(rows, block_rows), ceil_div(k, SCALE_BLOCK))
        shape = blocks if self.op.is_blockwise else (rows, 1) if self.op.is_rowwise else ()
        return Quantized(random_matrix(rows, k, self.input_dtype, generator), random_scales(size, shape, generator))


def _scales(matrix: Quantized) -> Tensor:
    assert matrix.scales is not None
    return matrix.scales


FORMAT = Fp8Format
