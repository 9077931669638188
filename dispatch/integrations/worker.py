"""The plugins' state in one worker process of an engine."""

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

from ..telemetry.engine_metrics import MetricsWriter

Ops = tuple[Op, ...]
"""The ops that one layer may call. Which one a call uses can depend on M."""


def modules_of(models: Iterable[torch.nn.Module], kind: Any = torch.nn.Module) -> list[Any]:
    """Return the models' modules that are instances of `kind`. A module that two models share is listed once."""
    return [*dict.fromkeys(each for model in models for each in model.modules() if isinstance(each, kind))]


class LayerKey(NamedTuple):
    """A layer's ops and shape. The report counts all layers with the same key together."""

    ops: Ops
    n: int
    k: int
    dims: Dims = ()


@dataclass
class Coverage:
    """The counts of layers and calls that a worker's report is made from."""

    served: Counter[LayerKey] = field(default_factory=Counter)
    """The number of layers that we serve, by their key."""
    notes: dict[LayerKey, str] = field(default_factory=dict)
    """Why the engine runs some calls of a served layer, where that is known when the model loads."""
    left: Counter[str] = field(default_factory=Counter)
    experts_left: Counter[str] = field(default_factory=Counter)
    """`left` and `experts_left` count the dense and the MoE layers that stay with the engine, by the reason."""
    hits: Counter[LayerKey] = field(default_factory=Counter)
    misses: Counter[LayerKey] = field(default_factory=Counter)
    bypass_reasons: dict[LayerKey, str] = field(default_factory=dict)
    """Why some calls of a served layer went to the engine without a table lookup."""
    engine_config_hits: Counter[LayerKey] = field(default_factory=Counter)
    """The hits of MoE layers that ran the engine's own kernel with a row's config."""
    fused: Counter[str] = field(default_factory=Counter)
    """Fused calls, by the steps that each did at once, such as "add+norm+quantise"."""
    lora: Counter[str] = field(default_factory=Counter)
    """With LoRA on: the `layers`, the `layers_served`, and the `hits` and `misses` of those."""
    untuned_lora: Counter[str] = field(default_factory=Counter)
    """The LoRA layers that lack only a row, by the command that tunes them."""

    def clear(self) -> None:
        """Reset the counts for a new model. The counters are emptied in place, since bindings refer to them."""
        for counter in vars(self).values():
            counter.clear()


class Worker:
    """The plugins' state. Apart from `coverage`, it covers every model in the process, a draft model too."""

    def __init__(self) -> None:
        self.coverage = Coverage()
        self.metrics: MetricsWriter | None = None
        """What writes this worker's counts to the engine's /metrics."""
        self.tuning_seconds = 0.0
        """How much of the budget for tuning at the start is spent. A draft model and LoRA layers may load later."""
        self.lora_wrappers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        """Each vLLM model's Punica wrapper, by the address of its tokens' adapter ids.

        Our LoRA op takes those ids, so it finds its own model's wrapper even from a graph in the compile cache.
        """
        self.expert_layers: dict[tuple[object, ...], Any] = {}
        """SGLang's served MoE layers, by the shape and dtype of w13 and by top_k. A call does not name its layer."""
        self.compiled_fallbacks: set[LayerKey] = set()
        """The keys of the layers whose engine kernel, which compiles at its first call, has been run."""
        self.unknown_collectives: set[str] | None = None
        """With several ranks, the collectives that are not known to be safe beside our kernels. None until checked."""
        self._layers_by_weight: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()
        self._weight_names: dict[int, str] = {}
        """The layer that owns each constant weight, and the weight's name there, by its address."""

    @cached_property
    def is_single_rank(self) -> bool:
        """Whether the engine has a single rank."""
        return not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1

    @property
    def may_overlap(self) -> bool:
        """Whether our kernels may use programmatic dependent launch: with one rank, or with only known collectives."""
        return self.is_single_rank or self.unknown_collectives == set()

    def declare_constant_weights(self, models: Iterable[torch.nn.Module]) -> None:
        """Record the models' weights as constant, so that a GEMM may load them before the previous kernel ends.

        An engine replaces weights only between forward passes. Each pass starts with ordinary launches, which wait for
        all kernels before them. A weight is any parameter that is a matrix, so its scales count too.
        """
        for layer in modules_of(models):
            for name, weight in layer._parameters.items():
                if weight is not None and weight.dim() == 2:
                    self._layers_by_weight[weight.data_ptr()], self._weight_names[weight.data_ptr()] = layer, name

    def is_constant(self, weight: Tensor) -> bool:
        """Return whether `weight` was declared constant, and is still at the address where it was loaded.

        A weight that was copied or computed for this call is not constant, even at an address that a layer once had.
        """
        if not self._layers_by_weight or (layer := self._layers_by_weight.get(address := weight.data_ptr())) is None:
            return False
        declared = layer._parameters.get(self._weight_names[address])
        return declared is weight or (declared is not None and declared.data_ptr() == address)

    def are_constant(self, *tensors: Tensor | None) -> bool:
        """Return whether each of a weight's tensors is constant or absent."""
        return all(self.is_constant(each) for each in tensors if each is not None)


WORKER = Worker()
