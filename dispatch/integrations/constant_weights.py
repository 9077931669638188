"""The weights that an engine never writes during a step, so that a product may load them before its wait.

An engine replaces weights only between steps, and each step starts with ordinary launches, which wait for all before.
"""

from collections.abc import Iterable
from weakref import ref

import torch
from torch import Tensor

_LAYERS: dict[int, ref[torch.nn.Module]] = {}
"""The layers of every model in this process, by the address that the weight had when it loaded."""


def declare(models: Iterable[torch.nn.Module]) -> None:
    for address in [address for address, layer in _LAYERS.items() if layer() is None]:
        del _LAYERS[address]
    for layer in (layer for model in models for layer in model.modules()):
        if (weight := layer._parameters.get("weight")) is not None and weight.dim() == 2:
            _LAYERS[weight.data_ptr()] = ref(layer)


def is_constant(weight: Tensor, address: int = 0) -> bool:
    """Whether this is a layer's own weight, where it was loaded. A caller that knows the `address` may pass it.

    A weight that was copied or computed for this call is not, even at an address that a layer's once had.
    """
    if not _LAYERS or (known := _LAYERS.get(address := address or weight.data_ptr())) is None:
        return False
    own = None if (layer := known()) is None else layer._parameters.get("weight")
    return own is weight or (own is not None and own.data_ptr() == address)
