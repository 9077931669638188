"""The weights that an engine never writes during a step, so that a product may load them before its wait.

An engine replaces weights only between steps, and each step starts with ordinary launches, which wait for all before.
"""

from collections.abc import Iterable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_LAYERS: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()
"""By the address of the weight."""


def declare(models: Iterable[torch.nn.Module]) -> None:
    for layer in (layer for model in models for layer in model.modules()):
        if (weight := layer._parameters.get("weight")) is not None and weight.dim() == 2:
            _LAYERS[weight.data_ptr()] = layer


def forget() -> None:
    _LAYERS.clear()


def is_constant(weight: Tensor) -> bool:
    """A weight that was copied or computed for this call is not, even at an address that a layer's once had."""
    if not _LAYERS or (layer := _LAYERS.get(address := weight.data_ptr())) is None:
        return False
    own = layer._parameters.get("weight")
    return own is not None and own.data_ptr() == address
