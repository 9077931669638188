"""The dense family's public call for any registered weight format, as benchmarks and tests need it."""

from torch import Tensor

from tuning_tables import Op

from ...formats.base import TORCH_DTYPES, Quantized
from ...formats.int4.packing import Int4Weight
from .half import linear
from .int4 import int4_linear
from .scaled import scaled_mm
from .weight_only import weight_only_linear


def dense_gemm(op: Op, input: Quantized, weight: Quantized, out: Tensor | None = None) -> Tensor:
    """Dispatch `input @ weight.T` through the public call for the op's format.

    `format_of` makes such operands. Only the FP8 call takes `out`, and the others allocate their result.
    """
    if op.weight_format.repacked:
        k, dtype = input.values.shape[-1], TORCH_DTYPES[op.weight_format.input]
        return int4_linear(input.values, Int4Weight(weight.values, k, dtype))
    if weight.scales is None:
        return linear(input.values, weight.values)
    if input.scales is None:
        return weight_only_linear(op, input.values, weight.values, weight.scales)
    operands = (input.values, weight.values.t(), input.scales, weight.scales.t())
    return scaled_mm(*operands, use_fast_accum=op.is_fast, out=out)
