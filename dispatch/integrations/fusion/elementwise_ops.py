"""The steps between an engine's products, as one op to its compiler. `joining.py` merges neighbouring ones."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...backends.activations import ACTIVATION_NAMES
from ...backends.quantization import UNQUANTIZED, Quantization, ScaleMode
from ...ops.elementwise import elementwise, empty_results
from .. import gemm_ops
from ..gemm_ops import opaque, plain

ROUNDING_SCHEMA = "str scales, bool power_of_two, int padding, Tensor? scale"
"""The last arguments of an op that may quantise: a `Quantization`, and any fixed scale."""
NOT_ROUNDED = (ScaleMode.NONE.value, *UNQUANTIZED[1:], None)
_FEEDS_GEMM_SCHEMA = "bool feeds_gemm=False"
"""Says that only a GEMM reads the result, and comes next. That GEMM may then start before this step's wait."""

RAN: Counter[str] = Counter()
"""Calls, by the steps that each did at once, such as "add+norm+quantise"."""


def note(scales: str, *steps: str | None) -> None:
    RAN["+".join(filter(None, (*steps, None if scales == ScaleMode.NONE else "quantise")))] += 1


def _run(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    epsilon: float,
    activation: str | None,
    scales: str,
    power_of_two: bool,
    padding: int,
    scale: Tensor | None,
    feeds_gemm: bool = False,
    *,
    earlier: Tensor | None = None,
    drops_sum: bool = False,
) -> list[Tensor]:
    note(scales, None if residual is None else "add", None if weight is None else "norm", activation)
    quantization, gate = Quantization(ScaleMode(scales), power_of_two, padding), ACTIVATION_NAMES.get(activation or "")
    return elementwise(
        x,
        quantization,
        plain(scale),
        activation=gate,
        weight=plain(weight),
        epsilon=epsilon,
        residual=residual,
        earlier=earlier,
        drops_sum=drops_sum,
        releases_early=feeds_gemm,
    )


step = opaque(
    f"engine_step(Tensor x, Tensor? residual, Tensor? weight, float epsilon, str? activation, {ROUNDING_SCHEMA},"
    f" {_FEEDS_GEMM_SCHEMA}) -> Tensor[]",
    _run,
    lambda x, residual, weight, epsilon, activation, scales, power_of_two, padding, *_: empty_results(
        x,
        x.shape[0],
        x.shape[1] // (2 if activation else 1),
        Quantization(ScaleMode(scales), power_of_two, padding),
        residual is not None,
    ),
    [RAN],
)


def _add_norm(
    x: Tensor, earlier: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float, drops_sum: bool, *rounding: Any
) -> list[Tensor]:
    """A step that leaves its sum to the next norm, or that is the next and so adds three terms."""
    return _run(x, residual, weight, epsilon, None, *rounding, earlier=earlier, drops_sum=drops_sum)


add_norm = opaque(
    "engine_add_norm(Tensor x, Tensor? earlier, Tensor residual, Tensor weight, float epsilon, bool drops_sum,"
    f" {ROUNDING_SCHEMA}, {_FEEDS_GEMM_SCHEMA}) -> Tensor[]",
    _add_norm,
    lambda x, earlier, residual, weight, epsilon, drops_sum, scales, power_of_two, padding, *_: empty_results(
        x, x.shape[0], x.shape[1], Quantization(ScaleMode(scales), power_of_two, padding), not drops_sum
    ),
    [RAN],
)


def gate(activation: str, x: Tensor) -> Tensor:
    """The activation of the first half of each row, times the second half."""
    (out,) = step(x.reshape(-1, x.shape[-1]), None, None, 0.0, activation, *NOT_ROUNDED)
    return out.view(*x.shape[:-1], out.shape[1])


def bind(activation: str | None, rounding: Sequence[Any], feeds_gemm: bool) -> Callable[[Tensor], list[Tensor]]:
    """Return a step with no norm, as a function of its input."""
    return gemm_ops.bind("engine_step", ..., None, None, 0.0, activation, *rounding, feeds_gemm)


def quantize(x: Tensor, scales: str, power_of_two: bool, padding: int, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """A matrix in e4m3, and its scales."""
    results = step(x, None, None, 0.0, None, scales, power_of_two, padding, scale)
    return results[0], results[1] if scale is None else scale
