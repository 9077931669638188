"""An engine's gate-up GEMM and the elementwise step after it, as one op to its compiler.

Whether they run as one kernel depends on M, and so is settled when the graph runs.
"""

from typing import Any

import torch
from torch import Tensor

from ...backends.activations import Activation
from ...backends.quantization import Quantization, ScaleMode
from ...ops.dense.base_gemm import GemmOperands
from ...ops.elementwise import empty_results
from ...ops.gated.fused import GatedOptions, select_gated
from .. import gemm_ops
from ..engine_ops import Binding, EngineOp
from ..gemm_ops import HALF, SCALED_GEMMS
from ..worker import WORKER, Weight
from . import elementwise_ops


def _select(
    gemm: str,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    dtype: torch.dtype,
    bias: Tensor | None,
    activation: str,
    scales: str,
    power_of_two: bool,
    padding: int,
    scale: Tensor | None,
) -> Binding:
    """`gemm` names the op that this replaces. For 16 bits `b` is the weight, and otherwise its transpose."""
    ops, scaled = SCALED_GEMMS.get(gemm) or (HALF[dtype], None)
    operands, chained = GemmOperands(a, b if scaled else b.t(), scale_a, scale_b, bias), WORKER.is_constant(b)
    quantization = Quantization(ScaleMode(scales), power_of_two, padding)
    options = GatedOptions(dtype, Activation(activation), quantization, ops[0].is_fast, chained, chained)
    k, n = operands.b.shape
    counts = [*gemm_ops.hit_of(Weight(ops, n, k)), *elementwise_ops.fused_call(scales, "product", activation)]
    return Binding(select_gated(operands, options, scale), _unfused, counts)


def _unfused(gemm: str, *arguments: Any) -> Any:
    a, b, scale_a, scale_b, dtype, bias, *gate = arguments
    _, scaled = SCALED_GEMMS.get(gemm, ((), None))
    both = scaled(a, b, scale_a, scale_b, dtype, bias) if scaled else gemm_ops.linear(a, b, bias)
    return elementwise_ops.step(both, None, None, 0.0, *gate, True)  # only this step reads `both`


GATED = EngineOp(
    "engine_gated(str gemm, Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, ScalarType dtype, Tensor? bias,"
    f" str activation, {elementwise_ops.QUANTIZATION_SCHEMA}) -> Tensor[]",
    _select,
    lambda gemm, a, b, scale_a, scale_b, dtype, bias, activation, scales, power_of_two, padding, scale: empty_results(
        a,
        a.shape[0],
        b.shape[scale_b is not None] // 2,
        Quantization(ScaleMode(scales), power_of_two, padding),
        dtype=dtype,
    ),
    "a b scale_a scale_b bias scale",
    weight="b",
)
gated_gemm = GATED.call
