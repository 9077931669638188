"""What a weight format does with tensors. The tuner's races and the tests need nothing else from a format."""

from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from tuning_tables import InputError, Op
from tuning_tables.keys import Dims
from tuning_tables.weight_formats import DType, Scaling

from . import format_of

TORCH_DTYPES = {DType.BF16: torch.bfloat16, DType.FP16: torch.float16, DType.E4M3: torch.float8_e4m3fn}
ALL_ROWS = slice(None)


class Quantized(NamedTuple):
    """A weight [N, K] or an input [M, K] as a format stores it. A matrix of 16-bit values has no scales."""

    values: Tensor
    scales: Tensor | None = None


def random_matrix(rows: int, columns: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Return standard normal values on the generator's device."""
    return torch.randn(rows, columns, generator=generator, device=generator.device, dtype=torch.float16).to(dtype)


def random_scales(size: float, shape: tuple[int, ...], generator: Generator) -> Tensor:
    """Return fp32 scales near `size`. They differ by up to three times, so that using the wrong one shows."""
    return size * (0.5 + torch.rand(shape, generator=generator, device=generator.device))


def random_rows(rows: int, columns: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Return a random matrix whose rows differ in size, so that their scales will differ."""
    return random_matrix(rows, columns, dtype, generator).mul_(random_scales(1, (rows, 1), generator))


class TensorFormat:
    """One weight format's quantiser, random operands, float64 reference and baseline. The defaults suit 16 bits."""

    def __init__(self, op: Op, dims: Dims = ()) -> None:
        self.op, self.weight_format = op, op.weight_format.with_dims(dims)
        self.input_dtype = TORCH_DTYPES[op.weight_format.input]
        self.output_dtype = TORCH_DTYPES[op.weight_format.outputs[0]]
        self.scales_accumulator = op.weight_format.scaling in (Scaling.TENSOR, Scaling.ROW)
        """Whether the scales multiply the finished accumulator, and not the values along K."""

    def quantize_weight(self, weight: Tensor) -> Quantized:
        """Quantise and pack a floating-point weight [N, K]."""
        return Quantized(weight.to(self.input_dtype))

    def random_weight(self, n: int, k: int, generator: Generator) -> Quantized:
        """Return a random weight for tests and races, on the generator's device."""
        return Quantized(random_matrix(n, k, self.input_dtype, generator))

    def random_input(self, m: int, k: int, generator: Generator) -> Quantized:
        """Return random activations for tests and races. Pass them through `first_rows` before a launch."""
        return Quantized(random_matrix(m, k, self.input_dtype, generator))

    def first_rows(self, input: Quantized, m: int) -> Quantized:
        """Return the first `m` tokens, with their scales laid out as `Call.contiguous` describes."""
        return Quantized(input.values[:m])

    def weight_reference(self, weight: Quantized, rows: slice = ALL_ROWS, scaled: bool = True) -> Tensor:
        """Return rows of the weight in float64. The first of `rows` is a multiple of 128.

        Without `scaled`, the scales that multiply the accumulator are left out. Rows keep any padding along K.
        """
        return weight.values[rows].double()

    def input_reference(self, input: Quantized, rows: slice = ALL_ROWS, scaled: bool = True) -> Tensor:
        """Return rows of the activations in float64. The arguments are those of `weight_reference`."""
        return input.values[rows].double()

    def torch_gemm(self, input: Quantized, weight: Quantized, out: Tensor) -> Tensor:
        """Run the GEMM as a miss does, into `out`. This is the baseline that a row must beat."""
        return torch.mm(input.values, weight.values.t(), out=out)


class WeightOnlyFormat(TensorFormat, ABC):
    """A format with 16-bit activations, and scales [N, ...] for groups of weights along K.

    A subclass implements `quantize_weight` and `dequantize_reference`.
    """

    @abstractmethod
    def quantize_weight(self, weight: Tensor) -> Quantized: ...

    @abstractmethod
    def dequantize_reference(self, values: Tensor, scales: Tensor, dtype: torch.dtype, /) -> Tensor:
        """Return the weight [N, K] in plain PyTorch. In `input_dtype` it must equal what `decode.cuh` computes."""

    def dequantize(self, values: Tensor, scales: Tensor, dtype: torch.dtype, /) -> Tensor:
        """Return the weight [N, K] for a miss. A format that has a kernel for this overrides it."""
        return self.dequantize_reference(values, scales, dtype)

    def shape_of(self, values: Tensor, scales: Tensor) -> tuple[int, int]:
        """Return the N and K of a packed weight. Raises InputError if the scales do not go with it."""
        weight_format, row_bytes = self.op.weight_format, values.shape[-1] * values.element_size()
        n, k = len(values), row_bytes * 8 // weight_format.weight.bits
        scale_bytes = weight_format.stored_bytes(k) - row_bytes
        if values.dim() != 2 or scales.shape != (n, scale_bytes // scales.element_size()):
            raise InputError(f"a {self.op} weight is a matrix with {scale_bytes} bytes of scales for each row")
        return n, k

    def random_weight(self, n: int, k: int, generator: Generator) -> Quantized:
        return self.quantize_weight(random_rows(n, k, self.input_dtype, generator))

    def weight_reference(self, weight: Quantized, rows: slice = ALL_ROWS, scaled: bool = True) -> Tensor:
        assert weight.scales is not None
        return self.dequantize_reference(weight.values[rows], weight.scales[rows], self.input_dtype).double()

    def torch_gemm(self, input: Quantized, weight: Quantized, out: Tensor) -> Tensor:
        assert weight.scales is not None
        return torch.mm(input.values, self.dequantize(weight.values, weight.scales, self.input_dtype).t(), out=out)


@cache
def weight_only_format(op: Op) -> WeightOnlyFormat:
    """Return `format_of(op)`, or raise InputError unless that is a weight-only format."""
    if not isinstance(found := format_of(op), WeightOnlyFormat):
        raise InputError(f"{op} is not a weight-only format")
    return found
