"""vLLM's Marlin kernel. It adds the bias itself, so a layer stores that in the kernel's order."""

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import scalar_types

from ..marlin import Marlin


def _make_workspace(device: torch.device) -> Tensor:
    """Return locks for as many blocks as this release's Marlin may launch."""
    locks: Tensor = marlin_utils.marlin_make_workspace_new(device, getattr(marlin_utils, "MARLIN_MAX_BLOCKS_PER_SM", 1))
    return locks


MARLIN = Marlin(marlin_utils, scalar_types, _make_workspace, permuted_bias=True)
