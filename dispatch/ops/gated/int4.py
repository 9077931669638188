"""`gated_linear` for an int4 weight."""

from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from tuning_tables import Problem

from ...backends.activations import Activation
from ...backends.elementwise.program import ElementwiseSpec
from ...backends.families.gated import GatedArgs
from ...backends.quantization import UNQUANTIZED
from ...errors import InputError
from ...formats.int4.orders import USUAL_ORDERS, Int4Orders
from ...formats.int4.packing import Int4Weight, check_weight
from ...runtime import state
from ...runtime.launch import UNCOUNTED, Handler
from ...runtime.selection import Selector, add_selector
from ...runtime.target import Target
from ...tensors.layouts import UNREADABLE, signature
from ..dense import int4 as dense
from ..dense.base_gemm import may_be_opaque
from ..elementwise import StepOperands, elementwise, elementwise_fallback, result_layouts
from ..library import TORCH_OPS, define
from .request import gated_request


def gated_int4_linear(x: Tensor, weight: Int4Weight, bias: Tensor | None, activation: Activation) -> Tensor:
    """Return `activation(gate) * up`, where the weight holds the gate's rows and then up's."""
    check_weight(weight)
    if not x.dim() or x.shape[-1] != weight.k:
        raise InputError(f"x must be [..., {weight.k}] for this weight, not {tuple(x.shape)}")
    rows = x.reshape(-1, weight.k)
    if not is_dynamo_compiling():
        out = _run(rows, *weight, bias, activation.value)
    elif may_be_opaque(x, *weight, bias):
        out = TORCH_OPS.gated_int4_linear.default(rows, *weight, bias, activation.value)
    else:
        gemm = dense.int4_linear(rows, weight, bias)
        out = elementwise_fallback(ElementwiseSpec(activation=activation), StepOperands(gemm))[0]
    return out.view(*x.shape[:-1], weight.n // 2)


def select_gated_int4(
    x: Tensor,
    weight: Int4Weight,
    bias: Tensor | None,
    activation: Activation,
    chained: bool = False,
    orders: Int4Orders = USUAL_ORDERS,
) -> Handler:
    """Return the handler of a call, which runs on the matrix `x`, the weight's three tensors and `bias`.

    `chained` asks for a dependent launch, and promises a constant weight. The fallback is `unfused_int4`.
    `orders` are those of `Call`.
    """
    try:
        layout = tuple(None if each is None else signature(each) for each in (x, *weight, bias))
        selector: Selector | None = state.SELECTORS.get(key := (Int4Weight, layout, activation, chained))
    except UNREADABLE:
        return UNCOUNTED
    selector = selector or add_selector(key, gated_request(dense.request_of(x, weight)), chained)
    if selector.fallback or _is_any_autocast_enabled():
        return selector.fallback or selector.missed("autocast is on")
    return selector.handlers.get(orders) or selector.add(
        orders, _target(selector.problem, x, weight, bias, activation, chained, orders)
    )


def unfused_int4(
    x: Tensor, weight: Int4Weight, bias: Tensor | None, activation: Activation, chained: bool = False
) -> list[Tensor]:
    """Run the fallback, which is also the baseline: a dispatched int4 GEMM, and then the elementwise kernel."""
    return elementwise(StepOperands(dense.int4_gemm(x, weight, bias, chained, chained)), UNQUANTIZED, activation)


def _target(
    problem: Problem,
    x: Tensor,
    weight: Int4Weight,
    bias: Tensor | None,
    activation: Activation,
    dependent: bool,
    orders: Int4Orders,
) -> Target | str:
    if isinstance(target := dense.target_for(problem, x, weight, bias, dependent, orders), str):
        return target
    call = target.call._replace(stride_d=problem.output_width, family_args=GatedArgs(activation))
    (output,) = result_layouts(problem.m, problem.output_width, UNQUANTIZED, x.dtype).values()
    return Target(call, target.operands._replace(outputs={"d": output}))


def _run(
    x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None, activation: str
) -> Tensor:
    """Run a call, given the arguments of the custom op below."""
    call = (x, Int4Weight(codes, scales, offsets), bias, Activation(activation))
    return (select_gated_int4(*call).run(x, codes, scales, offsets, bias) or unfused_int4(*call))[0]


define(
    "gated_int4_linear(Tensor x, Tensor codes, Tensor scales, Tensor? offsets, Tensor? bias, str activation) -> Tensor",
    _run,
    lambda x, codes, scales, offsets, bias, activation: x.new_empty((x.shape[0], scales.shape[1] // 2)),
)
