"""An engine's gate-up product with the step after it, as one op to its compiler.

Whether they run as one kernel depends on M, and so is settled when the graph runs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...backends.activations import Activation
from ...backends.quantization import Quantization, ScaleMode
from ...ops.dense.base_gemm import GemmOperands
from ...ops.elementwise import empty_results
from ...ops.gated.fused import GatedOptions, try_gated
from .. import gemm_ops
from ..constant_weights import is_constant
from ..gemm_ops import CALLS, HALF, SCALED_PRODUCTS, plain
from . import elementwise_ops


def _run(
    product: str,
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
) -> list[Tensor] | Callable[..., list[Tensor]]:
    """`product` names the op that this replaces. For 16 bits `b` is the weight, and otherwise its transpose."""
    ops, scaled = SCALED_PRODUCTS.get(product) or (HALF[dtype], None)
    operands = GemmOperands(a, plain(b) if scaled else plain(b).t(), plain(scale_a), plain(scale_b), plain(bias))
    quantization = Quantization(ScaleMode(scales), power_of_two, padding)
    chained = is_constant(b)
    options = GatedOptions(
        dtype, Activation(activation), quantization, ops[0].is_fast, dependent=chained, constant=chained
    )
    if results := try_gated(operands, options, plain(scale)):
        k, n = operands.b.shape
        CALLS[ops, n, k, True] += 1
        elementwise_ops.note(scales, "product", activation)
        return results
    return _unfused


def _unfused(product: str, *arguments: Any) -> list[Tensor]:
    a, b, scale_a, scale_b, dtype, bias, *gate = arguments
    _, scaled = SCALED_PRODUCTS.get(product, ((), None))
    both = scaled(a, b, scale_a, scale_b, dtype, bias) if scaled else gemm_ops.linear(a, b, bias)
    return elementwise_ops.step(both, None, None, 0.0, *gate, True)  # only this step reads `both`


NAME = "engine_gated"
product = gemm_ops.opaque(
    f"{NAME}(str product, Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, ScalarType dtype, Tensor? bias,"
    f" str activation, {elementwise_ops.ROUNDING_SCHEMA}) -> Tensor[]",
    _run,
    lambda product, a, b, scale_a, scale_b, dtype, bias, activation, scales, power_of_two, padding, scale: (
        empty_results(
            a,
            a.shape[0],
            b.shape[scale_b is not None] // 2,
            Quantization(ScaleMode(scales), power_of_two, padding),
            dtype=dtype,
        )
    ),
    [CALLS, elementwise_ops.RAN],
)
OP = torch.ops.gemm_dispatch.engine_gated.default
