"""What watches torch's ops, and so would not see a kernel of ours."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as _in_transform
from torch._C import _is_tracing, is_grad_enabled
from torch._C import _len_torch_dispatch_stack as _dispatch_modes
from torch.autograd import forward_ad

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
"""Any other subclass of tensor may watch, or have no memory of its own."""


def needs_grad(*tensors: Tensor | None) -> bool:
    return is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def is_observed(a: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    """Whether anything records torch's ops on these tensors just now. Every hit asks, so `needs_grad` is inlined."""
    if is_grad_enabled() and (a.requires_grad or w.requires_grad or (bias is not None and bias.requires_grad)):
        return True
    return forward_ad._current_level >= 0 or _in_transform() or _dispatch_modes() > 0 or _is_tracing()


def may_convert(tensor: Tensor) -> bool:
    """Whether a conversion kernel may read this tensor's memory, in place of plain PyTorch."""
    plain = tensor.is_cuda and type(tensor) in PLAIN_TYPES and not is_observed(tensor, tensor, None)
    return plain and not tensor.is_neg() and tensor.data_ptr() != 0
