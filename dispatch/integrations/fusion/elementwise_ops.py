"""The elementwise steps between an engine's GEMMs, as ops to its compiler. `graph_passes.py` merges neighbours."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...backends.activations import ACTIVATION_NAMES
from ...backends.elementwise.program import ElementwiseSpec
from ...backends.quantization import UNQUANTIZED, Quantization, ScaleMode
from ...ops.elementwise import StepOperands, empty_results, select_step, step_by_torch
from ..engine_ops import Binding, Counts, EngineOp
from ..worker import WORKER

QUANTIZATION_SCHEMA = "str scales, bool power_of_two, int padding, Tensor? scale"
"""The last arguments of an op that may quantise: the fields of a `Quantization`, and any fixed scale."""
NOT_QUANTIZED = (ScaleMode.NONE.value, *UNQUANTIZED[1:], None)
_FEEDS_GEMM_SCHEMA = "bool feeds_gemm=False"
"""Says that only a GEMM reads the result, and comes next. That GEMM may then start before this step's wait."""


def fused_call(scales: str, *steps: str | None) -> Counts:
    """Return the count of a call that does these steps at once, and then any quantising."""
    return [(WORKER.coverage.fused, "+".join(filter(None, (*steps, None if scales == ScaleMode.NONE else "quantise"))))]


class _Step(NamedTuple):
    """The arguments of either op."""

    x: Tensor
    earlier: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    epsilon: float
    activation: str | None
    drops_sum: bool
    scales: str
    power_of_two: bool
    padding: int
    scale: Tensor | None
    feeds_gemm: bool = False

    @property
    def operands(self) -> StepOperands:
        return StepOperands(self.x, self.residual, self.weight, self.scale, self.earlier)

    @property
    def spec(self) -> ElementwiseSpec:
        quantization = Quantization(ScaleMode(self.scales), self.power_of_two, self.padding)
        return self.operands.spec(quantization, ACTIVATION_NAMES.get(self.activation or ""), self.drops_sum)


def _define(name: str, first_arguments: str, operands: str, read: Callable[..., _Step]) -> EngineOp:
    """Define an op whose arguments `read` takes. They end with those of quantising, and `feeds_gemm`."""

    def select(*arguments: Any) -> Binding:
        spec, epsilon = (step := read(*arguments)).spec, step.epsilon
        handler = select_step(spec, step.operands, epsilon, step.feeds_gemm)
        counts = fused_call(step.scales, "add" * spec.residual, "norm" * spec.norm, step.activation)
        return Binding(handler, lambda *later: step_by_torch(spec, read(*later).operands, epsilon), counts, counts)

    def fake(x: Tensor, *others: Any) -> list[Tensor]:
        spec = read(x, *others).spec
        return empty_results(
            x, x.shape[0], x.shape[1] // (2 if spec.activation else 1), spec.quantization, spec.stores_sum
        )

    schema = f"{name}({first_arguments}, {QUANTIZATION_SCHEMA}, {_FEEDS_GEMM_SCHEMA}) -> Tensor[]"
    return EngineOp(schema, select, fake, operands)


STEP = _define(
    "engine_step",
    "Tensor x, Tensor? residual, Tensor? weight, float epsilon, str? activation",
    "x residual weight scale",
    lambda x, residual, weight, epsilon, gate, *rest: _Step(x, None, residual, weight, epsilon, gate, False, *rest),
)
"""Any residual add and norm, or a gate, and then any quantising."""
ADD_NORM = _define(
    "engine_add_norm",
    "Tensor x, Tensor? earlier, Tensor residual, Tensor weight, float epsilon, bool drops_sum",
    "x residual weight scale earlier",
    lambda x, earlier, residual, weight, epsilon, *rest: _Step(x, earlier, residual, weight, epsilon, None, *rest),
)
"""A norm that leaves its residual sum to the next norm, or that is the next and so adds three terms."""
step = STEP.call


def gate(activation: str, x: Tensor) -> Tensor:
    """Return the activation of the first half of each row, times the second half."""
    out: Tensor = step(x.reshape(-1, x.shape[-1]), None, None, 0.0, activation, *NOT_QUANTIZED)[0]
    return out.view(*x.shape[:-1], out.shape[1])


def bind(activation: str | None, quantization: Sequence[Any], feeds_gemm: bool) -> Callable[[Tensor], list[Tensor]]:
    """Return a step with no norm, as a function of its input."""
    return STEP.bind(..., None, None, 0.0, activation, *quantization, feeds_gemm)


def quantize(x: Tensor, scales: str, power_of_two: bool, padding: int, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return a matrix in e4m3, and its scales."""
    results = step(x, None, None, 0.0, None, scales, power_of_two, padding, scale)
    return results[0], results[1] if scale is None else scale
