"""Detecting autograd, tracers and tensor subclasses, which record torch's ops and so would not see our kernels."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as _in_transform
from torch._C import _is_tracing, is_grad_enabled
from torch._C import _len_torch_dispatch_stack as _dispatch_modes
from torch.autograd import forward_ad

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
"""The tensor types that our kernels accept. Any other subclass may intercept ops, or have no memory of its own."""


def needs_grad(*tensors: Tensor | None) -> bool:
    """Return whether autograd would record an op on these tensors."""
    return is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def is_observed(*tensors: Tensor | None) -> bool:
    """Return whether anything is recording torch's ops on these tensors."""
    return needs_grad(*tensors) or is_traced()


def is_traced() -> bool:
    """Return whether a tracer, a dispatch mode, a `torch.func` transform or forward-mode AD is active."""
    return forward_ad._current_level >= 0 or _in_transform() or _dispatch_modes() > 0 or _is_tracing()


def may_convert(tensor: Tensor) -> bool:
    """Return whether an elementwise kernel may read this tensor's memory directly, in place of PyTorch's ops."""
    plain = tensor.is_cuda and type(tensor) in PLAIN_TYPES and not is_observed(tensor)
    return plain and not tensor.is_neg() and tensor.data_ptr() != 0
