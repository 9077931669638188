"""Custom ops for an engine's gate-up GEMM together with the gated activation and quantization after it.

Whether those run as one kernel depends on M, and so is decided when the graph runs.
"""

from typing import Any

from torch import Tensor

from ...backends.activations import Activation
from ...backends.quantization import ScaleMode
from ...ops.dense.base_gemm import GemmOperands
from ...ops.elementwise import empty_results
from ...ops.gated.fused import GatedOptions, select_gated
from ...ops.gated.int4 import select_gated_int4
from .. import gemm_ops
from ..engine_ops import Binding, EngineOp
from ..gemm_ops import HALF, INT4_GEMMS, INT4_OPERANDS, INT4_SCHEMA, INT4_WEIGHTS, SCALED_GEMMS
from ..worker import WORKER, LayerKey
from . import elementwise_ops


def _select(gemm: str, *arguments: Any) -> Binding:
    """Return the binding for a call. `gemm` names the unfused op; `b` is [N, K] for 16 bits and [K, N] for FP8."""
    a, b, scale_a, scale_b, dtype, bias, activation, scales, power_of_two, padding, scale = arguments
    ops, scaled = SCALED_GEMMS.get(gemm) or (HALF[dtype], None)
    operands, chained = GemmOperands(a, b if scaled else b.t(), scale_a, scale_b, bias), WORKER.is_constant(b)
    quantization = elementwise_ops.quantization_from(scales, power_of_two, padding)
    options = GatedOptions(dtype, Activation(activation), quantization, ops[0].is_fast, chained, chained)
    k, n = operands.b.shape
    counts = [*gemm_ops.hit_of(LayerKey(ops, n, k)), *elementwise_ops.fused_call(scales, "product", activation)]
    return Binding(select_gated(operands, options, scale), _unfused, counts)


def _fake(gemm: str, *arguments: Any) -> list[Tensor]:
    a, b, _, scale_b, dtype, _, _, *quantization, _ = arguments
    width = b.shape[scale_b is not None] // 2
    return empty_results(a, a.shape[0], width, elementwise_ops.quantization_from(*quantization), dtype=dtype)


def _unfused(gemm: str, *arguments: Any) -> Any:
    """Run the fallback: the GEMM and the elementwise step as two ops."""
    a, b, scale_a, scale_b, dtype, bias, *gate = arguments
    _, scaled = SCALED_GEMMS.get(gemm, ((), None))
    gate_up = scaled(a, b, scale_a, scale_b, dtype, bias) if scaled else gemm_ops.linear(a, b, bias)
    return elementwise_ops.step(gate_up, None, None, 0.0, *gate, True)  # only this step reads `gate_up`


GATED = EngineOp(
    "engine_gated(str gemm, Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, ScalarType dtype, Tensor? bias,"
    f" str activation, {elementwise_ops.QUANTIZATION_SCHEMA}) -> Tensor[]",
    _select,
    _fake,
    "a b scale_a scale_b bias scale",
    weights="b",
)
gated_gemm = GATED.call


def _select_int4(gemm: str, *arguments: Any) -> Binding:
    """Return the binding for a call with an int4 weight. `gemm` names the unfused op."""
    x, *tensors, bias, activation = arguments
    weight, chained = gemm_ops.int4_weight(*tensors), WORKER.are_constant(*tensors)
    fused = elementwise_ops.fused_call(ScaleMode.NONE, "product", activation)
    handler = select_gated_int4(x, weight, bias, Activation(activation), chained, gemm_ops.INT4_ORDERS[gemm])
    return Binding(handler, _unfused_int4, [*gemm_ops.hit_of(gemm_ops.int4_layer_key(weight)), *fused])


def _unfused_int4(gemm: str, *arguments: Any) -> Any:
    """Run the fallback for an int4 weight: the GEMM and the activation as two ops."""
    *operands, activation = arguments
    gate_up = INT4_GEMMS[gemm].call(*operands)
    return elementwise_ops.step(gate_up, None, None, 0.0, activation, *elementwise_ops.NOT_QUANTIZED, True)


GATED_INT4 = EngineOp(
    f"engine_gated_int4(str gemm, {INT4_SCHEMA}, str activation) -> Tensor[]",
    _select_int4,
    lambda gemm, x, packed, scales, *_: [x.new_empty((x.shape[0], scales.shape[1] // 2))],
    INT4_OPERANDS,
    INT4_WEIGHTS,
)
"""The gated op of an int4 weight. It does not quantize its result."""
