"""`lora_linear`: a GEMM plus each token's adapter. A hit is fused; a miss is a dense GEMM and then PyTorch ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from tuning_tables import Op, Problem
from tuning_tables.families import Adapters
from tuning_tables.ops import lora_op, shape_fault

from ...backends.families.lora import A_NAMES, B_NAMES, LoraArgs
from ...errors import InputError
from ...runtime import state
from ...runtime.selection import Request, Selector, add_selector
from ...runtime.target import KernelOperands, Target, input_names
from ...tensors.layouts import FP8, UNREADABLE, row_stride, signature
from ...tensors.observers import PLAIN_TYPES
from ..dense.base_gemm import (
    GemmOperands,
    base_gemm,
    base_target,
    fused_request,
    gemm_request,
    may_be_opaque,
    operands_of,
)
from ..library import TORCH_OPS, define
from .fallback import LoraInputs, add_adapters
from .stacks import read_stacks


def lora_linear(
    x: Tensor,
    weight: Tensor,
    lora_a: Tensor | Sequence[Tensor | None],
    lora_b: Tensor | Sequence[Tensor | None],
    adapter_ids: Tensor | None,
    bias: Tensor | None = None,
    *,
    lora_scales: Tensor | None = None,
    x_quantized: Tensor | None = None,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    use_fast_accum: bool = False,
    loras: int | None = None,
) -> Tensor:
    """Return `x @ weight.T + bias`, plus `lora_scales[i] * x @ lora_a[i].T @ lora_b[i].T` for tokens whose id is `i`.

    `lora_a` is [slots, rank, K] and `lora_b` [slots, N, rank], or as vLLM has them, with a 1 after the slots. A fused
    weight takes a sequence of each, one for each slice of N, with None for a slice that has no adapter. An id out of
    range, such as -1, is no adapter, and `adapter_ids=None` says that of all tokens.

    An e4m3 weight multiplies `x_quantized`, with both scales as in `gated_linear`; the adapters still read `x`.
    `loras` is how many adapters are in use, if fewer than the slots. It only chooses the row.
    """
    _check_gemm(x, weight, x_quantized, x_scale, weight_scale)
    all_a, all_b = read_stacks(lora_a, lora_b, weight.shape[0])
    if all_a:
        _check_adapters(x, weight, all_a, all_b, lora_scales, loras)
    tokens = x.reshape(-1, x.shape[-1])
    a = tokens if x_quantized is None else x_quantized.reshape(tokens.shape)
    operands = operands_of(a, weight, x_scale, weight_scale, bias)
    if adapter_ids is None or not all_a:
        return base_gemm(operands, x.dtype, use_fast_accum).view(*x.shape[:-1], weight.shape[0])
    if not isinstance(adapter_ids, Tensor):
        raise InputError(f"adapter_ids must be a tensor or None, not {type(adapter_ids).__name__}")
    if adapter_ids.shape != x.shape[:-1] or adapter_ids.dtype not in (torch.int32, torch.int64):
        found = f"{adapter_ids.dtype} {tuple(adapter_ids.shape)}"
        raise InputError(f"adapter_ids must be int32 or int64 {tuple(x.shape[:-1])}, one for each token, not {found}")
    lora = LoraInputs(tokens, all_a, all_b, adapter_ids.reshape(-1), lora_scales)
    if not is_dynamo_compiling():
        out = _run(*operands, *lora, use_fast_accum, loras)
    elif may_be_opaque(x, weight, bias, lora_scales, *all_a, *all_b):
        out = TORCH_OPS.lora_linear.default(*operands, *lora, use_fast_accum, loras)
    else:
        out = unfused(operands, lora, use_fast_accum)
    return out.view(*x.shape[:-1], weight.shape[0])


def try_lora(
    operands: GemmOperands,
    lora: LoraInputs,
    fast: bool,
    loras: int | None = None,
    ranks: Tensor | None = None,
    dependent: bool = True,
) -> Tensor | None:
    """Count a call, and run it if a row has fused kernels for it. None means that the caller must run `unfused`.

    The shapes must already be known to agree. With `ranks`, the slices are parts of packed stacks, which
    `backends/families/lora.py` describes. `dependent` allows programmatic dependent launch.
    """
    tensors = (*operands, lora.x, lora.ids, lora.scales, ranks, *lora.a, *lora.b)
    try:
        key = (fast, loras, dependent, *[None if each is None else signature(each) for each in tensors])
        selector: Selector | None = state.SELECTORS.get(key)
    except UNREADABLE:
        return None
    selector = selector or add_selector(key, _request(operands, lora, fast, loras))
    if selector.fallback or _is_any_autocast_enabled():
        handler = selector.fallback or selector.missed("autocast is on")
    else:
        handler = selector.handlers.get(()) or selector.add(
            (), _target(selector.problem, operands, lora, ranks, dependent)
        )
    outputs = handler.run(*tensors)
    return outputs[0] if outputs else None


def unfused(operands: GemmOperands, lora: LoraInputs, fast: bool) -> Tensor:
    """Run the fallback: a dispatched dense GEMM, and then the adapters in PyTorch."""
    return add_adapters(base_gemm(operands, lora.x.dtype, fast), lora)


def _check_gemm(
    x: Tensor, weight: Tensor, quantized: Tensor | None, x_scale: Tensor | None, weight_scale: Tensor | None
) -> None:
    if weight.dim() != 2 or not x.dim() or x.shape[-1] != weight.shape[1]:
        raise InputError(f"x must be [..., K] and the weight [N, K], not {tuple(x.shape)} and {tuple(weight.shape)}")
    if x.dtype == FP8:
        raise InputError("the adapters read x before it is quantised; give the e4m3 values as x_quantized")
    if any((each is None) == (weight.dtype == FP8) for each in (quantized, x_scale, weight_scale)):
        raise InputError("x_quantized, x_scale and weight_scale go together, and with an e4m3 weight")
    if quantized is not None and (quantized.shape != x.shape or quantized.dtype != FP8):
        raise InputError(f"x_quantized must be e4m3 {tuple(x.shape)}, not {quantized.dtype} {tuple(quantized.shape)}")


def _check_adapters(
    x: Tensor, weight: Tensor, all_a: list[Tensor], all_b: list[Tensor], scales: Tensor | None, loras: int | None
) -> None:
    n, k = weight.shape
    slots, rank, _ = all_a[0].shape
    pairs = zip(all_a, all_b, strict=True)
    agree = all(a.shape == (slots, rank, k) and b.shape[::2] == (slots, rank) for a, b in pairs)
    if not agree or sum(b.shape[1] for b in all_b) != n:
        shapes = f"{[tuple(each.shape) for each in all_a]} and {[tuple(each.shape) for each in all_b]}"
        raise InputError(f"the stacks must be [slots, rank, {k}] and [slots, width, rank], {n} wide in all: {shapes}")
    if any(each.dtype != x.dtype for each in (*all_a, *all_b)):
        raise InputError(f"the adapters must have x's dtype, {x.dtype}")
    if scales is not None and (not isinstance(scales, Tensor) or scales.shape != (slots,)):
        found = tuple(scales.shape) if isinstance(scales, Tensor) else type(scales).__name__
        raise InputError(f"lora_scales must be a tensor with a number for each of the {slots} slots, not {found}")
    if loras is not None and not 1 <= loras <= slots:
        raise InputError(f"loras must be 1 to {slots}, the number of slots, not {loras}")


def _request(operands: GemmOperands, lora: LoraInputs, fast: bool, loras: int | None) -> Request | None:
    slots, rank, _ = lora.a[0].shape
    if not slots * rank or not (request := fused_request(gemm_request(operands, fast), lora_op)):
        return None
    weight, adapters = request.weight, Adapters(loras or slots, rank, len(lora.a))
    uneven = "a slice's width is not a multiple of 8" if any(each.shape[1] % 8 for each in lora.b) else None
    flaw = request.flaw or adapters.fault or uneven or shape_fault(Op(weight.op), *weight.shape)
    return request._replace(weight=weight._replace(dims=adapters.dims), flaw=flaw)


def _target(
    problem: Problem, operands: GemmOperands, lora: LoraInputs, ranks: Tensor | None, dependent: bool
) -> Target | str:
    x, all_a, all_b, ids, scales = lora
    if isinstance(target := base_target(problem, operands, x.dtype, dependent), str):
        return target
    vectors, stacks = [each for each in (ids, scales, ranks) if each is not None], [*all_a, *all_b]
    if any(type(each) not in PLAIN_TYPES or each.device != operands.a.device for each in (x, *vectors, *stacks)):
        return "an operand is a tensor subclass, or on another device"
    in_order = all(map(Tensor.is_contiguous, stacks)) if ranks is None else _are_parts(all_a) and _are_parts(all_b)
    if (stride_x := row_stride(x)) is None or not in_order or not all(each.is_contiguous() for each in vectors):
        return "the input's rows, the adapters, their ids or their scales are not contiguous"
    if scales is not None and scales.dtype != torch.float32:
        return "the adapters' scales are not fp32"
    if ranks is not None and ranks.dtype != torch.int32:
        return "the adapters' ranks are not int32"
    widths = tuple(each.shape[1] for each in all_b)
    args = LoraArgs(len(all_a[0]), widths, stride_x, ranks is not None, ids.dtype == torch.int64)
    (inputs, outputs, aligned), stack_names = target.operands, (*A_NAMES[: len(all_a)], *B_NAMES[: len(all_b)])
    inputs += input_names({"x": x, "ids": ids, "lora_scales": scales, "lora_ranks": ranks}) + stack_names
    names = KernelOperands(inputs, outputs, aligned | {"x", *stack_names})
    return Target(target.call._replace(family_args=args), names)


def _are_parts(stacks: Sequence[Tensor]) -> bool:
    """Return whether these stacks have the strides of one contiguous stack that was split by rows."""
    rows, columns = sum(each.shape[1] for each in stacks), stacks[0].shape[2]
    return all(each.stride() == (rows * columns, columns, 1) for each in stacks)


def _run(*arguments: Any) -> Tensor:
    """Run a call, given the arguments of the custom op below."""
    operands, lora, (fast, loras) = GemmOperands._make(arguments[:5]), LoraInputs._make(arguments[5:10]), arguments[10:]
    out = try_lora(operands, lora, fast, loras)
    return unfused(operands, lora, fast) if out is None else out


define(
    "lora_linear(Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? bias, Tensor x, Tensor[] lora_a,"
    " Tensor[] lora_b, Tensor ids, Tensor? scales, bool fast, int? loras) -> Tensor",
    _run,
    lambda a, b, scale_a, scale_b, bias, x, *_: x.new_empty((a.shape[0], b.shape[1])),
)
