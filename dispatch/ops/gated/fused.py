"""`gated_linear`: a gate-up GEMM and its activation, as one kernel on a hit and as two on a miss."""

from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from tuning_tables import Problem
from tuning_tables.weight_formats import SCALE_BLOCK

from ...backends.activations import Activation, parse_activation
from ...backends.elementwise.program import ElementwiseSpec
from ...backends.families.gated import GatedArgs
from ...backends.quantization import UNQUANTIZED, Quantization, ScaleMode
from ...errors import InputError
from ...formats.int4.packing import Int4Weight
from ...runtime import state
from ...runtime.launch import UNCOUNTED, Handler
from ...runtime.selection import Selector, add_selector
from ...runtime.target import Target
from ...tensors.layouts import FP8, UNREADABLE, signature
from ...tensors.observers import needs_grad
from ..dense.base_gemm import GemmOperands, base_gemm, base_target, gemm_request, may_be_opaque, operands_of
from ..elementwise import StepOperands, elementwise, elementwise_fallback, empty_results, result_layouts
from ..library import TORCH_OPS, define
from .int4 import gated_int4_linear
from .request import gated_request

_QUANTIZATIONS = {None: UNQUANTIZED, "row": Quantization(ScaleMode.TOKEN), "block": Quantization(ScaleMode.GROUP)}


class GatedOptions(NamedTuple):
    """The arguments of a gated call that are not tensors."""

    dtype: torch.dtype
    """The dtype of the bias, and of an output that is not quantised."""
    activation: Activation = Activation.SILU
    quantization: Quantization = UNQUANTIZED
    fast: bool = False
    dependent: bool = False
    constant: bool = False
    """`dependent` and `constant` are as in `select_linear`."""


class _Keywords(TypedDict, total=False):
    """The keyword arguments of `gated_linear` that do not change the type of its result."""

    activation: str
    x_scale: Tensor | None
    weight_scale: Tensor | None
    out_dtype: torch.dtype | None
    use_fast_accum: bool


@overload
def gated_linear(
    x: Tensor, weight: Tensor | Int4Weight, bias: Tensor | None = ..., *, quantize: None = ..., **kw: Unpack[_Keywords]
) -> Tensor: ...


@overload
def gated_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = ..., *, quantize: Literal["row", "block"], **kw: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...


def gated_linear(
    x: Tensor,
    weight: Tensor | Int4Weight,
    bias: Tensor | None = None,
    *,
    activation: str = "silu",
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    quantize: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return `activation(gate) * up`, N / 2 wide, where `weight` [N, K] holds the gate's rows and then up's.

    With e4m3 operands, `x` is a matrix and both scales are needed; `weight_scale` is laid out as the weight is. With
    `quantize`, the result is e4m3 and comes with its scales: one for each token, or for each 128 values.
    An `Int4Weight` takes only `bias` and `activation`.
    """
    gating, dtype = parse_activation(activation), out_dtype or (torch.bfloat16 if x.dtype == FP8 else x.dtype)
    if isinstance(weight, Int4Weight):
        if x_scale is not None or weight_scale is not None or quantize is not None or dtype != x.dtype:
            raise InputError("an int4 weight goes with no x_scale, weight_scale, out_dtype or quantize")
        return gated_int4_linear(x, weight, bias, gating)
    _check(x, weight, x_scale, weight_scale, dtype, quantize)
    operands = operands_of(x.reshape(-1, x.shape[-1]), weight, x_scale, weight_scale, bias)
    if not is_dynamo_compiling():
        results = _run(*operands, dtype, activation, quantize, use_fast_accum)
    elif may_be_opaque(x, weight) and not needs_grad(bias):
        results = TORCH_OPS.gated_linear.default(*operands, dtype, activation, quantize, use_fast_accum)
    else:
        spec = ElementwiseSpec(activation=gating, quantization=_QUANTIZATIONS[quantize])
        results = elementwise_fallback(spec, StepOperands(base_gemm(operands, dtype, use_fast_accum)))
    out = results[0].view(*x.shape[:-1], weight.shape[0] // 2)
    return out if quantize is None else (out, results[1])


def select_gated(operands: GemmOperands, options: GatedOptions, scale: Tensor | None = None) -> Handler:
    """Return the handler of a call, which runs on the operands and `scale`. Its fallback is `unfused`.

    The results, and the fixed `scale`, are as in `elementwise`.
    """
    try:
        layout = tuple(None if each is None else signature(each) for each in (*operands, scale))
        selector: Selector | None = state.SELECTORS.get(key := (layout, options))
    except UNREADABLE:
        return UNCOUNTED
    selector = selector or add_selector(key, gated_request(gemm_request(operands, options.fast)), options.constant)
    if selector.fallback or _is_any_autocast_enabled():
        return selector.fallback or selector.missed("autocast is on")
    return selector.handlers.get(()) or selector.add((), _target(selector.problem, operands, options, scale))


def unfused(operands: GemmOperands, options: GatedOptions) -> list[Tensor]:
    """Run the fallback, which is also the baseline: a dispatched dense GEMM, and then the elementwise kernel."""
    gemm = base_gemm(operands, options.dtype, options.fast, options.dependent, options.constant)
    return elementwise(StepOperands(gemm), options.quantization, options.activation)


def _check(
    x: Tensor, weight: Tensor, x_scale: Tensor | None, scale: Tensor | None, dtype: torch.dtype, quantize: str | None
) -> None:
    """Raise InputError unless the arguments of `gated_linear` agree with each other."""
    if quantize not in _QUANTIZATIONS:
        raise InputError(f"quantize must be 'row', 'block' or None, not {quantize!r}")
    if weight.dim() != 2 or weight.shape[0] % 2 or not x.dim() or x.shape[-1] != weight.shape[1]:
        shapes = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise InputError(f"x must be [..., K] and the weight [N, K] with an even N, not {shapes}")
    if not (x.dtype == FP8) == (x_scale is not None) == (scale is not None):
        raise InputError("x_scale and weight_scale go together, and with e4m3 operands")
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise InputError(f"the result must be floating point of 16 bits or more, not {dtype}; `quantize` gives e4m3")
    if x.dtype != FP8 and dtype != x.dtype:
        raise InputError(f"out_dtype goes with e4m3 operands; these give {x.dtype}")
    if x.dim() != 2 and (quantize or x.dtype == FP8):
        raise InputError(f"with scales x must be a matrix, not {tuple(x.shape)}")
    if quantize == "block" and weight.shape[0] % (2 * SCALE_BLOCK):
        raise InputError(f"quantize='block' needs N to be a multiple of {2 * SCALE_BLOCK}, not {weight.shape[0]}")


def _target(problem: Problem, operands: GemmOperands, options: GatedOptions, scale: Tensor | None) -> Target | str:
    a, width = operands.a, problem.n // 2
    target = base_target(problem, operands, options.dtype, options.dependent)
    if isinstance(target, str):
        return target
    if scale is not None and (scale.dtype, scale.numel(), scale.device) != (torch.float32, 1, a.device):
        return "the result's fixed scale is not one fp32 number on the same GPU"
    if not ElementwiseSpec(quantization=options.quantization).fits(width):
        return "there is no kernel that quantises a result of this width"
    call = target.call._replace(stride_d=width, family_args=GatedArgs(options.activation, options.quantization))
    layouts = result_layouts(problem.m, width, options.quantization, options.dtype).values()
    outputs = dict(zip(("d", "scale_d"), layouts, strict=False))
    inputs = (*target.operands.inputs, "scale_d" if options.quantization.scales is ScaleMode.FIXED else None)
    return Target(call, target.operands._replace(inputs=inputs, outputs=outputs))


def _run(*arguments: Any) -> list[Tensor]:
    """Run a call, given the arguments of the custom op below."""
    operands, (dtype, activation, quantize, fast) = GemmOperands._make(arguments[:5]), arguments[5:]
    options = GatedOptions(dtype, parse_activation(activation), _QUANTIZATIONS[quantize], fast)
    return select_gated(operands, options).run(*operands) or unfused(operands, options)


define(
    "gated_linear(Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? bias, ScalarType dtype,"
    " str activation, str? quantize, bool fast) -> Tensor[]",
    _run,
    lambda a, b, scale_a, scale_b, bias, dtype, activation, quantize, fast: empty_results(
        a, a.shape[0], b.shape[1] // 2, _QUANTIZATIONS[quantize], dtype=dtype
    ),
)
