"""The dense family's public call for any registered weight format, as benchmarks and tests need it."""

from torch import Tensor

from tuning_tables import Op

from ...formats.base import Quantized
from .half import linear
from .scaled import scaled_mm
from .weight_only import weight_only_linear


def dense_gemm(op: Op, input: Quantized, weight: Quantized) -> Tensor:
    """Dispatch `input @ weight.T` through the public call for the op's format. `format_of` makes such operands."""
    if weight.scales is None:
        return linear(input.values, weight.values)
    if input.scales is None:
        return weight_only_linear(op, input.values, weight.values, weight.scales)
    return scaled_mm(input.values, weight.values.t(), input.scales, weight.scales.t(), use_fast_accum=op.is_fast)
