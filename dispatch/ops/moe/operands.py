"""The arguments of an MoE call: checking them, and finding which op they make."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tuning_tables import InputError, Op
from tuning_tables.families import Routing
from tuning_tables.weight_formats import SCALE_BLOCK

from ...backends.activations import parse_activation
from ...backends.families.moe import MoeArgs, W13Order
from ...formats.fp8.scales import read_scales
from ...formats.int4.experts import check_experts
from ...formats.mx.experts import layout_of
from ...formats.mx.quantize import SCALE_DTYPES
from ...tensors.layouts import FP8, dtype_name
from .fallback import CLAMPED_SWIGLU, ExpertWeights

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_MXFP4_OPS = {torch.uint8: Op.MOE_MXFP4, torch.int32: Op.MOE_MXFP4_MARLIN}
_BLOCK = (SCALE_BLOCK, SCALE_BLOCK)


class MoeOperands(NamedTuple):
    """The tensor arguments of `moe`, by the same names."""

    x: Tensor
    w13: Tensor
    w2: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    a1_scale: Tensor | None = None
    a2_scale: Tensor | None = None
    expert_map: Tensor | None = None
    out: Tensor | None = None
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    w13_zero_points: Tensor | None = None
    w2_zero_points: Tensor | None = None

    @property
    def routing(self) -> Routing:
        count = self.w13.shape[0]
        return Routing(count, self.topk_ids.shape[1], count if self.expert_map is None else len(self.expert_map))

    def scales_used_by(self, op: Op) -> dict[str, Tensor]:
        """Return the given scales by name, as they are stored. Block FP8 ignores fixed input scales, as vLLM does."""
        scales = {"w13_scale": self.w13_scale, "w2_scale": self.w2_scale}
        if not op.is_blockwise:
            scales |= {"a1_scale": self.a1_scale, "a2_scale": self.a2_scale}
        return {name: each for name, each in scales.items() if each is not None}


class MoeOptions(NamedTuple):
    """The arguments of an MoE call that are not tensors."""

    activation: str = "silu"
    weights_on_input: bool = False
    global_num_experts: int = -1
    block_shape: tuple[int, ...] | None = None
    dependent: bool = False
    """Whether to use programmatic dependent launch."""
    writes_out_last: bool = False
    """Whether only the call's last kernel, after both GEMMs, may write `out`. Another stream may be reading it."""
    w13_order: W13Order = W13Order.GATE_FIRST
    marlin_zero_points: bool = False
    """Only `try_moe` takes these two other orders, for an engine, whose own kernel is then the fallback."""

    def family_args(self, experts: ExpertWeights, *, wide_ids: bool = False) -> MoeArgs:
        """Return the `Call.family_args` of a call with these options."""
        has_marlins = self.marlin_zero_points and experts.w13_zero_points is not None
        return MoeArgs(experts.activation, wide_ids, self.w13_order, has_marlins, experts.has_padded_swizzle)


def experts_of(operands: MoeOperands, options: MoeOptions) -> ExpertWeights:
    """Return a call's experts, with FP8's scales in fp32. Raises InputError unless the arguments make a layer."""
    for name, each in zip(MoeOperands._fields, operands, strict=True):
        if not isinstance(each, Tensor) and (each is not None or name not in MoeOperands._field_defaults):
            raise InputError(f"{name} must be a tensor, not {type(each).__name__}")
    _check_tokens(operands)
    _check_routing(operands, options.global_num_experts)
    has_mx_scales = operands.w13_scale is not None and operands.w13_scale.dtype in SCALE_DTYPES
    is_int4 = operands.w13.dtype == torch.int32 and not has_mx_scales
    if not is_int4 and (operands.w13_zero_points is not None or operands.w2_zero_points is not None):
        raise InputError(f"zero points are for int4 weights, and these are {_described(operands.w13)}")
    if operands.w13.dtype in _MXFP4_OPS and not is_int4:
        return _mxfp4_experts(operands, options)
    if operands.w13_bias is not None or operands.w2_bias is not None or options.activation == CLAMPED_SWIGLU:
        raise InputError(f"biases and {CLAMPED_SWIGLU} are for MXFP4 weights, and these are {_described(operands.w13)}")
    if is_int4:
        return _int4_experts(operands, options)
    _check_weights(operands)
    op = _op_of(operands, options.block_shape)
    scales = {name: read_scales(each, name) for name, each in operands.scales_used_by(op).items()}
    fixed = (scales.get("a1_scale"), scales.get("a2_scale"))
    if any(each is not None and each.numel() != 1 for each in fixed):
        raise InputError("a1_scale and a2_scale must each hold one number")
    a1_scale, a2_scale = (None if each is None else each.reshape(()) for each in fixed)
    weights = (operands.w13, operands.w2, scales.get("w13_scale"), scales.get("w2_scale"))
    return ExpertWeights(op, *weights, a1_scale, a2_scale, parse_activation(options.activation), operands.expert_map)


def _mxfp4_experts(operands: MoeOperands, options: MoeOptions) -> ExpertWeights:
    x, w13, w2, w13_scale, w2_scale = operands.x, operands.w13, operands.w2, operands.w13_scale, operands.w2_scale
    if w13_scale is None or w2_scale is None or w2.dtype != w13.dtype:
        raise InputError(
            f"{dtype_name(w13.dtype)} weights are MXFP4: w13 and w2 must both be so, and need w13_scale and w2_scale"
        )
    _refuse_fp8_arguments(operands, options, "MXFP4")
    if options.activation != CLAMPED_SWIGLU:
        raise InputError(f"MXFP4 experts need activation={CLAMPED_SWIGLU!r}, not {options.activation!r}")
    read_shape = layout_of(op := _MXFP4_OPS[w13.dtype]).read_shape
    first, (count, k, n) = read_shape(w13, w13_scale), read_shape(w2, w2_scale)
    _check_packed_sizes(x, first, (count, k, n))
    for name, bias, width in (("w13_bias", operands.w13_bias, 2 * n), ("w2_bias", operands.w2_bias, k)):
        if bias is not None and (bias.shape != (count, width) or bias.dtype not in _FLOATS):
            raise InputError(f"{name} must hold floats {[count, width]}, and is {_described(bias)}")
    experts = ExpertWeights(op, w13, w2, w13_scale, w2_scale, expert_map=operands.expert_map)
    return experts._replace(w13_bias=operands.w13_bias, w2_bias=operands.w2_bias)


def _int4_experts(operands: MoeOperands, options: MoeOptions) -> ExpertWeights:
    if operands.w13_scale is None or operands.w2_scale is None:
        raise InputError("int32 weights are int4, and need w13_scale and w2_scale")
    _refuse_fp8_arguments(operands, options, "int4")
    op = Op.MOE_INT4_FP16 if operands.w13_scale.dtype == torch.float16 else Op.MOE_INT4_BF16
    names = ("w13", "w2", "w13_scale", "w2_scale", "w13_zero_points", "w2_zero_points", "expert_map")
    tensors = {name: getattr(operands, name) for name in names}
    experts = ExpertWeights(op, activation=parse_activation(options.activation), **tensors)
    first, second = experts.int4_weights
    check_experts(first)
    check_experts(second)
    _check_packed_sizes(operands.x, first.sizes, second.sizes)
    if (first.dims, first.scales.dtype) != (second.dims, second.scales.dtype):
        raise InputError("w13 and w2 must have the same group size and type of scales, and both or neither zero points")
    return experts


def _refuse_fp8_arguments(operands: MoeOperands, options: MoeOptions, title: str) -> None:
    if any(each is not None for each in (operands.a1_scale, operands.a2_scale, options.block_shape)):
        raise InputError(f"a1_scale, a2_scale and block_shape are for float8_e4m3fn weights, and these are {title}")


def _check_packed_sizes(x: Tensor, first: tuple[int, int, int], second: tuple[int, int, int]) -> None:
    """Raise InputError unless the sizes that w13 and w2 were packed from make a layer for `x`."""
    count, k, n = second
    if k != x.shape[1] or first != (count, 2 * n, k):
        raise InputError(
            f"for x {list(x.shape)}, w13 must be packed from [experts, 2 N, {x.shape[1]}] and w2 from"
            f" [experts, {x.shape[1]}, N]: got {list(first)} and {list(second)}"
        )


def _check_tokens(operands: MoeOperands) -> None:
    x, out = operands.x, operands.out
    if x.dim() != 2 or x.dtype not in _FLOATS:
        raise InputError(f"x must be a matrix [tokens, K] of 16 bits or more, and is {_described(x)}")
    if out is not None and (out.shape != x.shape or out.dtype != x.dtype):
        raise InputError(f"out must be {_described(x)} as x is, and is {_described(out)}")


def _check_weights(operands: MoeOperands) -> None:
    x, w13, w2, k = operands.x, operands.w13, operands.w2, operands.x.shape[1]
    if w2.dim() != 3 or w2.shape[1] != k or w13.shape != (w2.shape[0], 2 * w2.shape[2], k) or not w2.numel():
        raise InputError(
            f"for x {list(x.shape)}, w13 must be [experts, 2 N, {k}] and w2 [experts, {k}, N], and neither empty:"
            f" got {list(w13.shape)} and {list(w2.shape)}"
        )
    if w13.dtype != w2.dtype or w13.dtype not in (x.dtype, FP8):
        names = ", ".join(dtype_name(each.dtype) for each in (x, w13, w2))
        raise InputError(f"w13 and w2 must both have x's dtype, or both be float8_e4m3fn: got {names}")


def _check_routing(operands: MoeOperands, global_num_experts: int) -> None:
    weights, ids, expert_map, m = operands.topk_weights, operands.topk_ids, operands.expert_map, operands.x.shape[0]
    if ids.dim() != 2 or ids.shape[0] != m or weights.shape != ids.shape:
        raise InputError(
            f"topk_weights and topk_ids must both be [{m}, top_k]: got {list(weights.shape)} and {list(ids.shape)}"
        )
    if weights.dtype not in _FLOATS or not _holds_integers(ids):
        got = f"{dtype_name(weights.dtype)} and {dtype_name(ids.dtype)}"
        raise InputError(f"topk_weights must hold floats and topk_ids integers: got {got}")
    if expert_map is not None and (expert_map.dim() != 1 or not len(expert_map) or not _holds_integers(expert_map)):
        raise InputError(f"expert_map must hold an integer for each expert, and is {_described(expert_map)}")
    if global_num_experts not in (-1, known := operands.routing.global_experts):
        holder = "w13, with no expert_map," if expert_map is None else "expert_map"
        raise InputError(f"global_num_experts is {global_num_experts}, but {holder} has {known} experts")


def _op_of(operands: MoeOperands, block_shape: tuple[int, ...] | None) -> Op:
    """Return the op that the weights' dtype and the scales' shapes stand for."""
    w13, w2, w13_scale, w2_scale = operands.w13, operands.w2, operands.w13_scale, operands.w2_scale
    if w13.dtype != FP8:
        if any(each is not None for each in (w13_scale, w2_scale, operands.a1_scale, operands.a2_scale, block_shape)):
            raise InputError(f"scales and block_shape are for float8_e4m3fn weights, and these are {_described(w13)}")
        return Op.MOE_FP16 if w13.dtype == torch.float16 else Op.MOE_BF16
    if w13_scale is None or w2_scale is None:
        raise InputError("float8_e4m3fn weights need w13_scale and w2_scale")
    if block_shape not in (None, _BLOCK):
        raise InputError(f"block_shape must be {list(_BLOCK)}, and is {list(block_shape or ())}")
    ops = (Op.MOE_FP8_BLOCK,) if block_shape else (Op.MOE_FP8_TENSOR_FAST, Op.MOE_FP8_ROW_FAST, Op.MOE_FP8_BLOCK)
    for op in ops:
        if w13_scale.shape in _scale_shapes(op, w13) and w2_scale.shape in _scale_shapes(op, w2):
            return op
    forms = ", or ".join(" and ".join(str(list(_scale_shapes(op, w)[0])) for w in (w13, w2)) for op in ops)
    raise InputError(f"w13_scale and w2_scale must be {forms}: got {list(w13_scale.shape)} and {list(w2_scale.shape)}")


def _scale_shapes(op: Op, weights: Tensor) -> list[tuple[int, ...]]:
    count, n, k = weights.shape
    if op.is_blockwise:
        return [(count, math.ceil(n / SCALE_BLOCK), math.ceil(k / SCALE_BLOCK))]
    return [(count, n, 1), (count, n)] if op.is_rowwise else [(count,), (count, 1), (count, 1, 1)]


def _holds_integers(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _described(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
