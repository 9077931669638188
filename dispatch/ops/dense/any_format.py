"""The dense family's public call for any registered weight format, as benchmarks and tests need it."""

from torch import Tensor

from tuning_tables import Op

from ...formats.base import Quantized
from ...formats.int4.tensors import as_int4_weight
from .half import linear
from .int4 import int4_linear
from .scaled import scaled_mm
from .weight_only import weight_only_linear


def dense_gemm(op: Op, input: Quantized, weight: Quantized, out: Tensor | None = None) -> Tensor:
    """Dispatch `input @ weight.T` through the public call for the op's format.

    `format_of` makes such operands. Only the FP8 call takes `out`, and the others allocate their result.
    """
    if op.weight_format.repacked:
        return int4_linear(input.values, as_int4_weight(weight))
    if weight.scales is None:
        return linear(input.values, weight.values)
    if input.scales is None:
        return weight_only_linear(op, input.values, weight.values, weight.scales)
    operands = (input.values, weight.values.t(), input.scales, weight.scales.t())
    return scaled_mm(*operands, use_fast_accum=op.is_fast, out=out)
