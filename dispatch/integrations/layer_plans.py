"""A plugin's plan for each layer of a model, and the planning that both engines share."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuning_tables import Op
from tuning_tables.plugin_support import fusion_applies
from tuning_tables.rivals import Rivals, cutlass_ops

from .. import runtime
from ..backends.families.moe import MoeArgs
from .gemm_ops import HALF, linear
from .preconditions import wants_fusion
from .worker import WORKER, LayerKey, Ops, modules_of

Patch = Callable[[], None]
"""A planned change to an engine's objects. Planning may fail on another release, so it changes nothing itself."""


class ServedLayer(NamedTuple):
    """The plan for a layer whose GEMM the plugin takes over."""

    key: LayerKey
    out_dtype: torch.dtype
    attach: Patch
    """Patches the layer so that its calls reach our op."""
    note: str = ""
    """Why the engine still runs some of the layer's calls."""
    experts: MoeArgs | None = None
    """The activation and weight layout of an MoE layer. None for a dense layer."""
    rivals: Rivals = ()
    """The kernels that the engine chose for the layer. If empty, those of a default install are assumed."""
    one_scale_up_to: float = 0
    """The largest M at which the input and the weight have one scale each, so that a call has the key's last op."""

    def op_for(self, m: int) -> Op:
        """Return the op that a call of this many tokens looks up."""
        return self.key.ops[-1 if m <= self.one_scale_up_to else 0]


LayerPlan = ServedLayer | str
"""A string in place of a `ServedLayer` says why the layer stays with the engine."""
ServedLayers = Mapping[Any, ServedLayer]
"""The plans of the layers that the plugin serves, by the engine's layer object."""


def should_fuse(capability: Iterable[int] | None) -> bool:
    """Return whether fusion is on and supported, which needs a Hopper GPU and no unknown collective."""
    major, minor = capability or (0, 0)
    return wants_fusion(runtime.current().settings) and fusion_applies(10 * major + minor, WORKER.may_overlap)


def cutlass_ops_on(capability: Iterable[int]) -> Ops:
    """Return the row-wise and the per-tensor op that are as precise as an engine's CUTLASS FP8 kernel on this GPU."""
    major, minor = capability
    return cutlass_ops(10 * major + minor)


def find_dense_layers(model: torch.nn.Module, linear_class: type, head_class: type, embedding_class: type) -> list[Any]:
    """Return a model's linear layers and its LM head. A model with no head multiplies by its embedding instead."""
    return modules_of([model], (linear_class, head_class if modules_of([model], head_class) else embedding_class))


def plan_unquantized_linear(layer: Any) -> LayerPlan:
    """Return the plan for a layer whose quantization method only calls `torch.nn.functional.linear`."""
    weight = getattr(layer, "weight", None)
    if weight is None or weight.dim() != 2 or weight.dtype not in HALF:
        return "its weight is not a bf16 or fp16 matrix"
    attach = partial(setattr, layer.quant_method, "apply", _apply_linear)
    return ServedLayer(LayerKey(HALF[weight.dtype], *weight.shape), weight.dtype, attach)


def _apply_linear(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, layer.weight, bias)
