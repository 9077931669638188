"""Turning a launch's operands into the tensors that an engine's MoE kernel takes."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tuning_tables import Op
from tuning_tables.weight_formats import SCALE_BLOCK

from ..call import Call

Make = Callable[[str, tuple[int, ...], torch.dtype], Tensor | None]
"""Returns an MoE launch's contiguous operand, given its name, shape and dtype, or None if the call has none."""


class EngineOperands(NamedTuple):
    """The inputs of an engine's MoE layer."""

    x: Tensor
    w13: Tensor
    w2: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    expert_map: Tensor | None
    keywords: Mapping[str, object]
    """The scales and options, which both engines' `fused_experts_impl` name alike."""


def block_shape(op: Op) -> list[int] | None:
    """Return an op's `block_shape` argument, as both engines take it."""
    return [SCALE_BLOCK, SCALE_BLOCK] if op.is_blockwise else None


def operands_of(call: Call, make: Make) -> tuple[EngineOperands, Tensor]:
    """Return a call's input tensors and its output tensor, each of which comes from `make`."""
    op, m, n, k = call.problem
    experts, top_k, global_experts = call.problem.routing
    half = torch.float16 if call.half_out else torch.bfloat16
    stored = torch.float8_e4m3fn if op.is_fp8 else half

    def needed(name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        tensor = make(name, shape, dtype)
        assert tensor is not None, name
        return tensor

    def scales(name: str, rows: int, columns: int) -> Tensor | None:
        blocks = (-(-rows // SCALE_BLOCK), -(-columns // SCALE_BLOCK))
        shape = blocks if op.is_blockwise else (rows, 1) if op.is_rowwise else ()
        return needed(name, torch.float32, experts, *shape) if op.is_fp8 else None

    keywords = {
        "activation": call.family_args.activation.value,
        "use_fp8_w8a8": op.is_fp8,
        "per_channel_quant": op.is_rowwise,
        "w1_scale": scales("scale_w", 2 * n, k),
        "w2_scale": scales("scale_w2", k, n),
        "a1_scale": make("scale_a", (1,), torch.float32),
        "a2_scale": make("scale_a2", (1,), torch.float32),
        "block_shape": block_shape(op),
    }
    x, w13, w2 = needed("a", half, m, k), needed("w", stored, experts, 2 * n, k), needed("w2", stored, experts, k, n)
    topk_weights = needed("topk_weights", torch.float32, m, top_k)
    topk_ids = needed("topk_ids", torch.int64 if call.family_args.wide_ids else torch.int32, m, top_k)
    expert_map = make("expert_map", (global_experts,), torch.int32)
    return EngineOperands(x, w13, w2, topk_weights, topk_ids, expert_map, keywords), needed("d", half, m, k)


def tensor_at(address: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a contiguous tensor over existing memory, which it does not own."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=device).set_(storage).view(shape)


def quantized_like(x: Tensor, fixed: Tensor | None, per_token: bool, block: int | None) -> tuple[Tensor, Tensor]:
    """Allocate the values and scales that an engine's quantiser would return for `x`, without filling them."""
    shape = (len(x), -(-x.shape[1] // block)) if block else (len(x), 1) if per_token else (1,)
    scales = x.new_empty(shape, dtype=torch.float32) if fixed is None else fixed
    return torch.empty_like(x, dtype=torch.float8_e4m3fn), scales
