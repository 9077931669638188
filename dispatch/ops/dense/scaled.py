"""Dense GEMMs in FP8. `_select` runs for every call, so it reads as little of each tensor as it can."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuning_tables import Problem, WeightKey
from tuning_tables.ops import scaled_op
from tuning_tables.weight_formats import SCALE_BLOCK, Scaling

from ...backends import ScaleStrides
from ...formats.fp8.fallback import ScaledOperands, adapted_scaled_mm, check_out, needs_adapting, torch_has_block_gemm
from ...formats.fp8.scales import read_scales
from ...runtime.launch import UNCOUNTED, Handler
from ...runtime.selection import Request, Selector, add_selector
from ...runtime.state import SELECTORS
from ...runtime.target import Target, target_of
from ...tensors.layouts import FP8, HALF_OPS, UNREADABLE, dtype_name, signature, weight_flaw
from ..library import TORCH_OPS, define


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = torch.bfloat16,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Compute `torch._scaled_mm`, where `b` is `weight.t()`, but with bf16 output by default.

    Row-wise scales may also be flat, or a single number on one side. Block scales may have either memory layout.
    Scales in `uint8` are E8M0 exponents.
    """
    if is_dynamo_compiling():
        check_out(out, out_dtype)
        new: Tensor = TORCH_OPS.scaled_mm.default(a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum)
        return new if out is None else out.copy_(new)
    selector, handler = _select(a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum, out)
    if outputs := handler.run(a, b, scale_a, scale_b, bias, out):
        return outputs[0]
    if out is None and not (selector and (selector.adapted_op or not scale_a.dtype == scale_b.dtype == torch.float32)):
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum)
    return _to_torch(selector, (a, b, scale_a, scale_b), bias, scale_result, out_dtype, use_fast_accum, out)


def select_for_engine(
    operands: ScaledOperands, bias: Tensor | None, dtype: torch.dtype, fast: bool, chained: bool
) -> tuple[Handler, Callable[..., Tensor] | None]:
    """Return the handler of an engine's call, which runs on the operands and the bias, and perhaps torch's GEMM.

    A `torch` row means that torch beat the engine's kernel. If the operands are laid out as they were in that race,
    torch's GEMM is given as a function of the operands, dtype and bias. `chained` stands for both `dependent` and
    `constant` of `select_linear`.
    """
    selector, handler = _select(*operands, bias, None, dtype, fast, None, chained, chained)
    if not (selector and selector.torch_wins):
        return handler, None

    def by_torch(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, bias: Any) -> Tensor:
        return _to_torch(selector, (a, b, scale_a, scale_b), bias, None, dtype, fast, None)

    as_raced = isinstance(target_for(selector.problem, operands, bias, dtype, None, False), Target)
    has_gemm = not selector.problem.op.is_blockwise or torch_has_block_gemm(operands[0].device)
    return handler, by_torch if as_raced and has_gemm else None


def scaled_gemm(
    operands: ScaledOperands,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
    dependent: bool,
    constant: bool = False,
) -> Tensor:
    """Run an FP8 GEMM for one of our layers, on a row's kernel or in torch. The last two are as in `select_linear`."""
    selector, handler = _select(*operands, bias, None, dtype, fast, None, dependent, constant)
    outputs = handler.run(*operands, bias)
    return outputs[0] if outputs else _to_torch(selector, operands, bias, None, dtype, fast, None)


def _select(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    scale_result: Tensor | None,
    dtype: torch.dtype | None,
    fast: bool,
    out: Tensor | None,
    dependent: bool = False,
    constant: bool = False,
) -> tuple[Selector | None, Handler]:
    """Return the selector of a call, and its handler, which runs on `a`, `b`, their scales, `bias` and `out`."""
    try:
        key = (a.shape, b.shape, b.stride(), scale_a.shape, scale_b.shape, a.dtype, a.device, fast, constant)
        selector: Selector | None = SELECTORS.get(key)
    except UNREADABLE:
        return None, UNCOUNTED
    selector = selector or add_selector(key, request_of((a, b, scale_a, scale_b), fast), constant)
    if selector.fallback:
        return selector, selector.fallback
    try:
        layout = (
            type(a), a.stride(), type(b), b.dtype, b.get_device(), dtype, dependent, scale_result is None,
            type(scale_a), scale_a.dtype, scale_a.get_device(), scale_a.stride(),
            type(scale_b), scale_b.dtype, scale_b.get_device(), scale_b.stride(),
            None if bias is None else signature(bias),
            None if out is None else signature(out),
        )  # fmt: skip
    except UNREADABLE:
        return selector, UNCOUNTED
    if (handler := selector.handlers.get(layout)) is None:
        target = target_for(selector.problem, (a, b, scale_a, scale_b), bias, dtype, out, dependent)
        handler = selector.add(layout, target if scale_result is None else "the result is scaled")
    return selector, handler


def scaling_of(m: int, n: int, k: int, scale_a: Sequence[int], scale_b: Sequence[int]) -> Scaling | None:
    """Return the kind of scaling that scales of these shapes stand for, or None if we have no such kind."""
    one_a, one_b = math.prod(scale_a) == 1, math.prod(scale_b) == 1
    if one_a and one_b:
        return Scaling.TENSOR
    if (one_a or tuple(scale_a) in ((m,), (m, 1))) and (one_b or tuple(scale_b) in ((n,), (n, 1), (1, n))):
        return Scaling.ROW
    k_blocks, n_blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
    return Scaling.BLOCK if (tuple(scale_a), tuple(scale_b)) == ((m, k_blocks), (k_blocks, n_blocks)) else None


def request_of(operands: ScaledOperands, fast: bool) -> Request | None:
    """Return the lookup request for a call, or None if its shapes do not make a GEMM."""
    a, b, scale_a, scale_b = operands
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        return None
    (m, k), n = a.shape, b.shape[1]
    if a.dtype != FP8 or not (scaling := scaling_of(m, n, k, scale_a.shape, scale_b.shape)):
        return Request(WeightKey(dtype_name(a.dtype), n, k), m, a.device, _NO_KERNELS)
    op = scaled_op(scaling, fast)
    adapted = op if needs_adapting(op, operands) else None
    return Request(WeightKey(op, n, k), m, a.device, weight_flaw(b.detach().t()), adapted)


_NO_KERNELS = "there are no kernels for this dtype and scaling"


def target_for(
    problem: Problem,
    operands: ScaledOperands,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    out: Tensor | None,
    dependent: bool,
) -> Target | str:
    """Return the launch target for these tensors, or why no kernel can run them."""
    a, b, scale_a, scale_b = operands
    if b.dtype != FP8 or scale_a.dtype != torch.float32 or scale_b.dtype != torch.float32:
        return "the weight is not e4m3, or the scales are not fp32"
    if dtype is None or dtype not in HALF_OPS:
        return "the output is neither bf16 nor fp16"
    if problem.op.is_blockwise:
        strides = ScaleStrides(scale_a.stride(0), scale_b.stride(1), scale_a.stride(1), scale_b.stride(0))
    elif scale_a.is_contiguous() and scale_b.is_contiguous():
        strides = ScaleStrides(int(scale_a.numel() > 1), int(scale_b.numel() > 1))
    else:
        return "the scales are not contiguous"
    tensors = {"a": a, "w": b, "scale_a": scale_a, "scale_w": scale_b, "bias": bias, "d": out}
    return target_of(problem, tensors, stride_w=b.stride(1), dtype=dtype, scale_strides=strides, dependent=dependent)


def _with_fp32_scales(operands: ScaledOperands) -> ScaledOperands:
    """Convert per-tensor, row-wise and block scales to fp32. Other scalings, such as MX, are for torch to read."""
    a, b, scale_a, scale_b = operands
    if scale_a.dtype == scale_b.dtype == torch.float32 or a.dim() != 2 or b.dim() != 2 or a.dtype != FP8:
        return operands
    if not scaling_of(a.shape[0], b.shape[1], a.shape[1], scale_a.shape, scale_b.shape):
        return operands
    return a, b, read_scales(scale_a, "the input's scale"), read_scales(scale_b, "the weight's scale")


def _to_torch(
    selector: Selector | None,
    operands: ScaledOperands,
    bias: Tensor | None,
    scale_result: Tensor | None,
    dtype: torch.dtype | None,
    fast: bool,
    out: Tensor | None,
) -> Tensor:
    """Run the fallback, after converting any scales that torch would refuse."""
    if selector:
        operands = _with_fp32_scales(operands)
    if selector and selector.adapted_op:
        return adapted_scaled_mm(selector.adapted_op, operands, bias, scale_result, dtype, fast, out)
    return torch._scaled_mm(*operands, bias, scale_result, dtype, fast, out=out)


define(
    "scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, Tensor? scale_result,"
    " ScalarType? out_dtype, bool use_fast_accum) -> Tensor",
    scaled_mm,
    lambda a, b, *rest: a.new_empty((a.shape[0], b.shape[1]), dtype=rest[4] or a.dtype),
)
