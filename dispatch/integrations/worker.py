"""All that the plugins remember in one worker process of an engine."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tuning_tables import Op
from tuning_tables.keys import Dims

Ops = tuple[Op, ...]
"""The ops that one layer may call. Which of them it does can depend on M."""


class Weight(NamedTuple):
    """The format and shape that alike layers share, and are counted under."""

    ops: Ops
    n: int
    k: int
    dims: Dims = ()


@dataclass
class Coverage:
    """The counts behind a worker's report."""

    served: Counter[Weight] = field(default_factory=Counter)
    """The layers that we serve."""
    notes: dict[Weight, str] = field(default_factory=dict)
    """Why some calls of a served layer stay with the engine all the same."""
    left: Counter[str] = field(default_factory=Counter)
    experts_left: Counter[str] = field(default_factory=Counter)
    """`left` and `experts_left` count the dense and the MoE layers that stay with the engine, by the reason."""
    hits: Counter[Weight] = field(default_factory=Counter)
    misses: Counter[Weight] = field(default_factory=Counter)
    refusals: dict[Weight, str] = field(default_factory=dict)
    """Why some calls of a served weight never asked for a row."""
    engine_config_hits: Counter[Weight] = field(default_factory=Counter)
    """The hits of MoE layers that ran the engine's own kernel with a row's config."""
    fused: Counter[str] = field(default_factory=Counter)
    """Fused calls, by the steps that each did at once, such as "add+norm+quantise"."""
    lora: Counter[str] = field(default_factory=Counter)
    """With LoRA on: the `layers`, the `layers_served`, and the `hits` and `misses` of those."""
    untuned_lora: Counter[str] = field(default_factory=Counter)
    """The LoRA layers that lack only a row, by the command that tunes them."""

    def clear(self) -> None:
        """Start again for a new model. The counters are emptied in place, since bound ops hold them."""
        for counter in vars(self).values():
            counter.clear()


class Worker:
    """The plugins' state. Apart from `coverage`, it holds for every model in the process, a draft model too."""

    def __init__(self) -> None:
        self.coverage = Coverage()
        self.lora_wrappers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        """Each vLLM model's Punica wrapper, by the address of its tokens' adapter ids.

        Our LoRA op takes those ids, so it finds its own model's wrapper even from a graph in the compile cache.
        """
        self.expert_layers: dict[tuple[object, ...], Any] = {}
        """SGLang's served MoE layers, by the shape and dtype of w13 and by top_k. A call does not name its layer."""
        self._layers_by_weight: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()

    @cached_property
    def is_alone(self) -> bool:
        """Whether the engine has a single rank. Only then do our kernels use programmatic dependent launch.

        An engine's fused all-reduce reads its residual before its wait, and so assumes more of the kernels before it.
        """
        return not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1

    def declare_constant_weights(self, models: Iterable[torch.nn.Module]) -> None:
        """Note the weights that the engine never writes during a step, so that a GEMM may load them before its wait.

        An engine replaces weights only between steps, and each step starts with ordinary launches, which wait for all
        kernels before them.
        """
        for layer in (layer for model in models for layer in model.modules()):
            if (weight := layer._parameters.get("weight")) is not None and weight.dim() == 2:
                self._layers_by_weight[weight.data_ptr()] = layer

    def is_constant(self, weight: Tensor) -> bool:
        """Return whether this is a declared layer's own weight, where it was loaded.

        A weight that was copied or computed for this call is not, even at an address that a layer's once had.
        """
        if not self._layers_by_weight or (layer := self._layers_by_weight.get(address := weight.data_ptr())) is None:
            return False
        own = layer._parameters.get("weight")
        return own is weight or (own is not None and own.data_ptr() == address)


WORKER = Worker()
