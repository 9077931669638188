"""Reading tensors as problems: which op a call is, and whether our kernels can take its layout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tuning_tables import Op
from tuning_tables.ops import SCALE_BLOCK

from . import mx
from .backends import ALIGNMENT, Call
from .observers import PLAIN_TYPES
from .routes import Subject, Target

HALF_OPS = {torch.bfloat16: Op.BF16, torch.float16: Op.FP16}
FP8 = torch.float8_e4m3fn


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def half_subject(x: Tensor, weight: Tensor, transposed: bool) -> Subject | None:
    """For x . weight^T, or for x . weight if `transposed`. None where the shapes do not make a product."""
    if not x.dim() or not weight.dim():
        return None
    op, m, k = HALF_OPS.get(x.dtype) or dtype_name(x.dtype), math.prod(x.shape[:-1]), x.shape[-1]
    if weight.dim() != 2:
        return Subject(op, m, weight.shape[-1] if weight.dim() > 2 else 1, k, x.device, "the weight is not a matrix")
    weight = weight.detach().t() if transposed else weight
    if weight.shape[1] != k:
        return None
    return Subject(op, m, weight.shape[0], k, x.device, _weight_flaw(weight))


def scaled_subject(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, fast: bool) -> Subject | None:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        return None
    (m, k), n = a.shape, b.shape[1]
    op = scaling(m, n, k, scale_a.shape, scale_b.shape) if a.dtype == FP8 else None
    if op is None:
        return Subject(dtype_name(a.dtype), m, n, k, a.device, "there are no kernels for this dtype and scaling")
    op = Op(f"{op}_fast") if fast and op is not Op.FP8_BLOCK else op
    return Subject(op, m, n, k, a.device, _weight_flaw(b.detach().t()))


def mx_subject(x: Tensor, weight: Tensor, scales: Tensor) -> Subject | None:
    op, n, k = mx.format_of(weight, scales)
    if not x.dim() or x.shape[-1] != k:
        return None
    flaw = None if x.dtype == torch.bfloat16 else "the input is not bf16"
    return Subject(op, math.prod(x.shape[:-1]), n, k, x.device, flaw or _weight_flaw(weight))


def mx_target(subject: Subject, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Target | str:
    op, _, _ = mx.format_of(weight, scales)
    if scales.stride(1) != 1:
        return "the rows of scales are not contiguous"
    target = _target(subject, x, weight.stride(0) * op.widening // 2, bias, x.dtype, None, [weight, scales])
    return (
        target if isinstance(target, str) else target._replace(call=target.call._replace(scale_w_step=scales.stride(0)))
    )


def scaling(m: int, n: int, k: int, scale_a: Sequence[int], scale_b: Sequence[int]) -> Op | None:
    """The precise op that scales of these shapes mean."""
    one_a, one_b = math.prod(scale_a) == 1, math.prod(scale_b) == 1
    if one_a and one_b:
        return Op.FP8_TENSOR
    if (one_a or tuple(scale_a) in ((m,), (m, 1))) and (one_b or tuple(scale_b) in ((n,), (n, 1), (1, n))):
        return Op.FP8_ROW
    k_blocks, n_blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
    return Op.FP8_BLOCK if (tuple(scale_a), tuple(scale_b)) == ((m, k_blocks), (k_blocks, n_blocks)) else None


def half_target(subject: Subject, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Target | str:
    if weight.dtype != x.dtype:
        return "the operands' dtypes differ"
    return _target(subject, x, weight.stride(int(transposed)), bias, x.dtype, None, [weight])


def scaled_target(
    subject: Subject,
    operands: tuple[Tensor, Tensor, Tensor, Tensor],
    bias: Tensor | None,
    dtype: torch.dtype | None,
    out: Tensor | None,
    dependent: bool,
) -> Target | str:
    a, b, scale_a, scale_b = operands
    if b.dtype != FP8 or scale_a.dtype != torch.float32 or scale_b.dtype != torch.float32:
        return "the weight is not e4m3, or the scales are not fp32"
    if dtype is None or dtype not in HALF_OPS:
        return "the output is neither bf16 nor fp16"
    if subject.op == Op.FP8_BLOCK:
        steps = (scale_a.stride(0), scale_b.stride(1), scale_a.stride(1), scale_b.stride(0))
    elif scale_a.is_contiguous() and scale_b.is_contiguous():
        steps = (int(scale_a.numel() > 1), int(scale_b.numel() > 1), 0, 0)
    else:
        return "the scales are not contiguous"
    target = _target(subject, a, b.stride(1), bias, dtype, out, [b, scale_a, scale_b])
    if isinstance(target, str):
        return target
    names = ("scale_a_step", "scale_w_step", "scale_a_k_step", "scale_w_k_step")
    return target._replace(call=target.call._replace(**dict(zip(names, steps, strict=True)), dependent=dependent))  # type: ignore[arg-type]


def _target(
    subject: Subject,
    x: Tensor,
    stride_w: int,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: Tensor | None,
    others: Sequence[Tensor],
) -> Target | str:
    op, m, n, k, device, _ = subject
    for tensor in (x, bias, out, *others):
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.device != device):
            return "an operand is a tensor subclass, or on another device"
    if bias is not None and (bias.dtype != dtype or bias.shape != (n,) or not bias.is_contiguous()):
        return "the bias is not a contiguous vector of the output's dtype"
    if (stride_a := row_stride(x)) is None:
        return f"the input's rows are not contiguous, evenly spaced and a multiple of {ALIGNMENT} bytes apart"
    if out is not None and (out.shape != (m, n) or out.dtype != dtype):
        return "`out` has another shape or dtype"
    if (stride_d := n if out is None else row_stride(out)) is None:
        return f"`out`'s rows are not contiguous and a multiple of {ALIGNMENT} bytes apart"
    shape = (*x.shape[:-1], n)
    strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
    call = Call(Op(op), m, n, k, stride_a, stride_w, stride_d, dtype == torch.float16, bias=bias is not None)
    return Target(call, shape, strides, dtype)


def row_stride(tensor: Tensor) -> int | None:
    """The one distance between all its rows, if they are contiguous, aligned and do not overlap."""
    *leading, (width, step) = zip(tensor.shape, tensor.stride(), strict=True)
    leading = [(size, stride) for size, stride in reversed(leading) if size > 1]
    expected = first = leading[0][1] if leading else width
    for size, stride in leading:
        if stride != expected:
            return None
        expected *= size
    return first if step == 1 and first >= width and first * tensor.element_size() % ALIGNMENT == 0 else None


def _weight_flaw(weight: Tensor) -> str | None:
    if weight.stride(1) != 1:
        return "the weight is not stored [N, K]"
    if row_stride(weight) is None or weight.shape[0] * 2 % ALIGNMENT:
        return f"the rows of the weight or the output are not a multiple of {ALIGNMENT} bytes apart"
    return None
