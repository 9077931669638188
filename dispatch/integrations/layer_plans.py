"""What a plugin means to do with each layer, and the parts of that choice which both engines share."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuning_tables.rivals import Rivals, cutlass_ops

from .. import runtime
from ..backends.families.moe import MoeArgs
from .gemm_ops import HALF, linear
from .worker import WORKER, Ops, Weight


class Served(NamedTuple):
    """A layer whose product we can take over."""

    weight: Weight
    out_dtype: torch.dtype
    attach: Callable[[], None]
    """Routes the layer's calls to us."""
    note: str = ""
    """Why some of its calls stay with the engine all the same."""
    experts: MoeArgs | None = None
    """How a layer of experts is called. A dense layer has no activation until fusion finds the gate after it."""
    rivals: Rivals = ()
    """The kernels that the engine chose for the layer. Without any, they are those of a stock install."""


Plan = Served | str
"""A text says why the layer stays with the engine."""


def fuses(capability: Iterable[int] | None) -> bool:
    """Whether fusion is on, and applies: on Hopper, with one rank."""
    settings = runtime.current().settings
    wanted = settings.fusion and not settings.disable and not settings.batch_invariant
    return wanted and tuple(capability or ()) == (9, 0) and WORKER.is_alone


def cutlass_ops_on(capability: Iterable[int]) -> Ops:
    """Return the row-wise and the per-tensor op that are as precise as an engine's CUTLASS FP8 kernel on this GPU."""
    major, minor = capability
    return cutlass_ops(10 * major + minor)


def dense_layers(model: torch.nn.Module, linear_class: type, head_class: type, embedding_class: type) -> list[Any]:
    """A model with no head of its own multiplies by its embedding."""
    has_head = any(isinstance(module, head_class) for module in model.modules())
    kinds = (linear_class, head_class if has_head else embedding_class)
    return [module for module in model.modules() if isinstance(module, kinds)]


def plan_half(layer: Any) -> Plan:
    """For a layer whose method does no more than call `torch.nn.functional.linear`."""
    weight = getattr(layer, "weight", None)
    if weight is None or weight.dim() != 2 or weight.dtype not in HALF:
        return "its weight is not a bf16 or fp16 matrix"
    attach = partial(setattr, layer.quant_method, "apply", _apply_half)
    return Served(Weight(HALF[weight.dtype], *weight.shape), weight.dtype, attach)


def _apply_half(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, layer.weight, bias)
