"""Applying autocast to a GEMM's operands, since torch does not do that for our kernels."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)
OTHER_DTYPE = "autocast wants another dtype"


def cast(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the input and the bias as autocast would cast them, if the weight already has autocast's dtype."""
    kind = x.device.type
    if kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind) or not agrees(weight):
        return x, bias
    x = x.to(weight.dtype) if x.dtype in _CASTABLE else x
    return x, bias.to(weight.dtype) if isinstance(bias, Tensor) and bias.dtype in _CASTABLE else bias


def agrees(tensor: Tensor) -> bool:
    """Return whether autocast is off, or would leave a tensor's dtype as it is."""
    kind = tensor.device.type
    return not torch.is_autocast_enabled(kind) or torch.get_autocast_dtype(kind) == tensor.dtype


def disabled(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which autocast is off for the device."""
    return torch.autocast(device.type, enabled=False) if torch._C._is_any_autocast_enabled() else nullcontext()
