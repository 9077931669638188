"""Planning a dense int4 layer, for either engine and for either of the kernels whose tensors we read."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuning_tables import InputError
from tuning_tables.rivals import Rival

from ..formats.int4.packing import MIDDLE_CODE, Int4Weight, check_weight
from . import gemm_ops
from .engine_ops import plain_tensor
from .layer_plans import LayerPlan, Patch, ServedLayer

Int4Operands = tuple[Tensor, Tensor, Tensor | None]
"""A layer's packed codes, its scales, and its offsets or zero points if it has any."""
_CODE_BITS, _WHOLE_CHANNEL = 4, -1
_HOPPER = (9, 0)


class Int4Config(NamedTuple):
    """What an engine says of a layer with packed integer weights. N and K are this rank's."""

    code_type: Any
    """The engine's `ScalarType` of the codes."""
    dtype: torch.dtype
    n: int
    k: int
    group_size: int
    act_order: bool

    @classmethod
    def of(cls, config: Any) -> "Int4Config":
        """Read vLLM's `MPLinearLayerConfig`, or SGLang's class with the same fields."""
        k, n = config.partition_weight_shape
        return cls(config.weight_type, config.act_type, n, k, config.group_size, getattr(config, "has_g_idx", False))


def plan_int4(
    config: Int4Config,
    operands: Int4Operands,
    rival: str,
    has_our_layout: Callable[[Int4Weight], bool],
    *,
    capability: Iterable[int],
    attach: Patch,
) -> LayerPlan:
    """Return the plan for a layer that runs the kernel `rival`. `has_our_layout` probes that kernel for a weight."""
    if tuple(capability) != _HOPPER:
        return "our int4 kernel needs a Hopper GPU"
    code_type = config.code_type
    if code_type.size_bits != _CODE_BITS:
        return f"its weights have {code_type.size_bits} bits"
    if code_type.is_floating_point() or code_type.signed or code_type.bias != MIDDLE_CODE * (operands[2] is None):
        return f"its weights have the type {code_type}"
    if config.act_order:
        return "its weights are in act-order"
    if config.dtype not in gemm_ops.HALF:
        return "its activations are not bf16 or fp16"
    try:
        weight = gemm_ops.int4_weight(*map(plain_tensor, operands))
        check_weight(weight)
    except (InputError, RuntimeError, IndexError) as error:
        return f"our kernel cannot read its tensors: {error}"
    if weight.n > config.n or weight.k > config.k:
        return "the engine pads its weight"
    group_size = config.k if config.group_size == _WHOLE_CHANNEL else config.group_size
    if (weight.n, weight.k, weight.group_size, weight.dtype) != (config.n, config.k, group_size, config.dtype):
        return "its tensors do not have the shapes and type that its config gives"
    if not has_our_layout(weight):
        kernel = rival.partition("/")[2].title()
        return f"this release's {kernel} orders its weights in another way than our kernel reads them"
    return ServedLayer(gemm_ops.int4_layer_key(weight), config.dtype, attach, rivals=(Rival(rival),))
