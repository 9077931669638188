"""Custom ops for the elementwise steps between an engine's GEMMs: norms, gated activations and quantization."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...backends.activations import ACTIVATION_NAMES
from ...backends.elementwise.program import ElementwiseSpec
from ...backends.quantization import UNQUANTIZED, Quantization, ScaleMode
from ...ops.elementwise import StepOperands, empty_results, select_step, step_by_torch
from ..engine_ops import Binding, Counts, EngineOp
from ..worker import WORKER

QUANTIZATION_SCHEMA = "str scales, bool power_of_two, int padding, Tensor? scale"
"""The last arguments of an op that may quantize: the fields of a `Quantization`, and any fixed scale."""
NOT_QUANTIZED = (ScaleMode.NONE.value, *UNQUANTIZED[1:], None)
_FEEDS_GEMM_SCHEMA = "bool feeds_gemm=False"
"""`feeds_gemm` says that the next kernel is a GEMM and the result's only reader. That GEMM may then launch early."""


def quantization_from(scales: str, power_of_two: bool = False, padding: int = UNQUANTIZED.padding) -> Quantization:
    """Return the `Quantization` that an op's arguments describe."""
    return Quantization(ScaleMode(scales), power_of_two, padding)


def fused_call(scales: str, *steps: str | None) -> Counts:
    """Return the counts that record one fused call of these steps, followed by quantization if `scales` has any."""
    return [(WORKER.coverage.fused, "+".join(filter(None, (*steps, None if scales == ScaleMode.NONE else "quantise"))))]


def _define(name: str, first_arguments: str, operands: str) -> EngineOp:
    """Define an op that takes `first_arguments`, and then those of `QUANTIZATION_SCHEMA` and `feeds_gemm`."""

    def read(arguments: Sequence[Any]) -> tuple[ElementwiseSpec, dict[str, Any]]:
        given = dict(zip(op.argument_names, arguments, strict=False))
        quantization = quantization_from(given["scales"], given["power_of_two"], given["padding"])
        activation, tensors = ACTIVATION_NAMES.get(given.get("activation") or ""), op.operands_of(arguments)
        return StepOperands(*tensors).spec(quantization, activation, given.get("drops_sum", False)), given

    def select(*arguments: Any) -> Binding:
        spec, given = read(arguments)
        tensors, epsilon = StepOperands(*op.operands_of(arguments)), given["epsilon"]
        handler = select_step(spec, tensors, epsilon, given.get("feeds_gemm", False))
        counts = fused_call(given["scales"], "add" * spec.residual, "norm" * spec.norm, given.get("activation"))
        return Binding(
            handler, lambda *later: step_by_torch(spec, StepOperands(*op.operands_of(later)), epsilon), counts, counts
        )

    def fake(*arguments: Any) -> list[Tensor]:
        (spec, _), x = read(arguments), arguments[0]
        width = x.shape[1] // (2 if spec.activation else 1)
        return empty_results(x, x.shape[0], width, spec.quantization, spec.stores_sum)

    schema = f"{name}({first_arguments}, {QUANTIZATION_SCHEMA}, {_FEEDS_GEMM_SCHEMA}) -> Tensor[]"
    op = EngineOp(schema, select, fake, operands)
    return op


STEP = _define(
    "engine_step",
    "Tensor x, Tensor? residual, Tensor? weight, float epsilon, str? activation",
    "x residual weight scale",
)
"""An RMS norm with an optional residual add, or a gated activation, or neither; and then optional quantization."""
ADD_NORM = _define(
    "engine_add_norm",
    "Tensor x, Tensor? earlier, Tensor residual, Tensor weight, float epsilon, bool drops_sum",
    "x residual weight scale earlier",
)
"""One of a pair of norms with residual adds. The first does not store its sum, so the second adds three terms."""
step = STEP.call


def gate(activation: str, x: Tensor) -> Tensor:
    """Return a gated activation: the activation of the first half of each row, times the second half."""
    out: Tensor = step(x.reshape(-1, x.shape[-1]), None, None, 0.0, activation, *NOT_QUANTIZED)[0]
    return out.view(*x.shape[:-1], out.shape[1])


def bind(activation: str | None, quantization: Sequence[Any], feeds_gemm: bool) -> Callable[[Tensor], list[Tensor]]:
    """Return a gated activation, quantization or both, as a function of the input matrix."""
    return STEP.bind(..., None, None, 0.0, activation, *quantization, feeds_gemm)


def quantize(x: Tensor, quantization: tuple[str, bool, int], scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Quantize a matrix to e4m3, and return its values and scales."""
    results = step(x, None, None, 0.0, None, *quantization, scale)
    return results[0], results[1] if scale is None else scale
