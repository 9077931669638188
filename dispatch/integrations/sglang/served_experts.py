"""What the plugin remembers of SGLang's served MoE layers, whose kernels' calls do not name their layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..worker import LayerKey


class ServedExperts(NamedTuple):
    """What a call needs to know about the served MoE layers of one shape."""

    key: LayerKey
    expert_map: Tensor | None
    """The layer's `local_expert_map`."""


def local_expert_map(config: Any, w13: Tensor) -> Tensor | None:
    """Return the map for a rank that holds only some experts, or None. `config` is the layer's `MoeRunnerConfig`.

    SGLang's expert ids are already local. This map changes no id, and only selects the rows for such a rank.
    """
    if config.num_experts == len(w13):
        return None
    places = torch.arange(config.num_experts, dtype=torch.int32, device=w13.device)
    places[len(w13) :] = -1
    return places
