"""The LoRA fallback: each token's adapter in PyTorch. It never synchronises, so a CUDA graph can capture it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...tensors import autocast
from ...tensors.rounding import rounded_to


class LoraInputs(NamedTuple):
    """The adapters of one call, with the tokens that they read and each token's adapter id."""

    x: Tensor
    """The tokens in 16 bits, [M, K]."""
    a: Sequence[Tensor]
    """For each slice of N, its A matrices [slots, rank, K]."""
    b: Sequence[Tensor]
    """For each slice of N, its B matrices [slots, width, rank]."""
    ids: Tensor
    scales: Tensor | None = None


def add_adapters(base: Tensor, lora: LoraInputs) -> Tensor:
    """Return `base` plus each token's adapter. fp16 adapters run in fp32, so that only the result can overflow."""
    if base.dtype != torch.float16:
        return _add_adapters(base, lora, None)
    wide = lora._replace(x=lora.x.float(), a=[each.float() for each in lora.a], b=[each.float() for each in lora.b])
    with autocast.disabled(base.device):
        return _add_adapters(base.float(), wide, torch.float16).half()


def _add_adapters(base: Tensor, lora: LoraInputs, shrunk_dtype: torch.dtype | None) -> Tensor:
    """Add the adapters by multiplying each token by every slot and keeping its own. The work grows with the slots."""
    x, all_a, all_b, ids, scales = lora
    slots, rank, _ = all_a[0].shape
    own = ids[:, None] == torch.arange(slots, device=ids.device)
    parts = []
    for part, a, b in zip(base.split([each.shape[1] for each in all_b], 1), all_a, all_b, strict=True):
        shrunk = (x @ a.flatten(0, 1).t()).unflatten(1, (slots, rank))
        shrunk = rounded_to(shrunk if scales is None else shrunk * scales[:, None], shrunk_dtype or shrunk.dtype)
        # Zero times NaN is NaN, so such values leave B, and come back only for the tokens of their own slot.
        finite = b.nan_to_num(0, 0, 0).transpose(1, 2).flatten(0, 1)
        poisoned = own.to(b.dtype) @ b.isfinite().all(2).logical_not().to(b.dtype) > 0
        total = torch.addmm(part, torch.where(own[..., None], shrunk, 0).flatten(1), finite)
        parts.append(total.masked_fill(poisoned, math.nan))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
