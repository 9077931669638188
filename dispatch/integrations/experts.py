"""What both plugins do with a layer of experts. The engines call theirs inside an opaque op, so ours needs none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuning_tables import InputError

from ..ops.moe import try_moe
from ..ops.moe_operands import Operands, Options, experts_of
from .plans import Plan, Served
from .products import CALLS, REFUSALS, Weight, is_alone, plain

BIASES = "its experts have biases"
CLAMPED = "its gating is clamped"


def plan_experts(
    layer: dict[str, Any], dtype: torch.dtype, top_k: int, options: Options, attach: Callable[[Weight], None]
) -> Plan:
    """`layer` has the fields of `Operands` that are the same in every call."""
    sizes = {"x": layer["w13"].shape[-1], "topk_weights": top_k, "topk_ids": top_k}
    dtypes = {"x": dtype, "topk_weights": torch.float32, "topk_ids": torch.int32}
    operands = Operands(**layer, **{name: torch.empty(0, size, dtype=dtypes[name]) for name, size in sizes.items()})
    try:
        experts = experts_of(operands, options)
    except InputError as error:
        return f"dispatch.moe does not take it: {error}"
    _, k, n = experts.w2.shape
    weight = Weight((experts.op,), n, k, operands.routing.dims)
    return Served(weight, dtype, lambda: attach(weight), activation=experts.activation)


def try_experts(weight: Weight, operands: Operands, options: Options, factor: float = 1) -> Tensor | None:
    """Count the call, and run it if a row serves it. None means that the engine's kernel must."""
    try:
        out = try_moe(Operands(*map(plain, operands)), options._replace(dependent=is_alone()), factor)
    except InputError as error:
        return refuse(weight, f"dispatch.moe does not take it: {error}")
    CALLS[weight.counter(out is not None)] += 1
    return out


def refuse(weight: Weight, reason: str) -> Tensor | None:
    """Count a call that we must not take. Always None."""
    CALLS[weight.counter(False)] += 1
    REFUSALS[weight] = reason
    return None
