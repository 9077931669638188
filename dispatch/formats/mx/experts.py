"""Choosing between the two layouts of MXFP4 experts."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tuning_tables import Op

from . import marlin, swizzle


class ExpertsLayout(NamedTuple):
    """The functions of one layout. Each takes the elements and the scales."""

    pack_experts: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    unpack_experts: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    dequantize_packed: Callable[[Tensor, Tensor], Tensor]
    read_shape: Callable[[Tensor, Tensor], tuple[int, int, int]]


def layout_of(op: Op) -> ExpertsLayout:
    """Return the layout of an MXFP4 MoE op's weights."""
    module = swizzle if op.has_swizzled_experts else marlin
    return ExpertsLayout(*(getattr(module, name) for name in ExpertsLayout._fields))
