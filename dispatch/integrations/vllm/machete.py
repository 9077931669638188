"""Calls of vLLM's Machete kernel for int4 weights, which a miss falls back on and the tuner races."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from ...formats.int4.nibbles import words_of
from ...formats.int4.packing import LARGEST_CODE, Int4Weight, pack

CODE_TYPES = {False: scalar_types.uint4b8, True: scalar_types.uint4}
"""Machete's type of 4-bit codes, by whether the weight has zero points."""
_CODES_PER_WORD, _WHOLE_CHANNEL = 8, -1
_PROBE_SHAPE = (256, 192)
"""An N and a K with several of Machete's blocks along each."""


def gemm(x: Tensor, packed: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None = None) -> Tensor:
    """Run Machete on the parameters of one of vLLM's layers. `packed` has the shape [K / 8, N]."""
    if x.dim() != 2:
        return gemm(x.reshape(-1, x.shape[-1]), packed, scales, offsets, bias).view(*x.shape[:-1], packed.shape[1])
    groups = scales.shape[0]
    out: Tensor = _custom_ops.machete_mm(
        a=x,
        b_q=packed,
        b_type=CODE_TYPES[offsets is not None],
        b_group_scales=scales,
        b_group_zeros=offsets,
        b_group_size=_WHOLE_CHANNEL if groups == 1 else x.shape[1] // groups,
    )
    return out if bias is None else out.add_(bias)


@cache
def has_our_layout(dtype: torch.dtype, zero_points: bool, device: torch.device) -> bool:
    """Return whether the installed Machete orders a weight's codes as we do, by having it repack a small one."""
    codes = torch.randint(LARGEST_CODE + 1, _PROBE_SHAPE, generator=torch.Generator().manual_seed(0), device="cpu")
    theirs = _custom_ops.machete_prepack_B(words_of(codes).to(device).t(), dtype, CODE_TYPES[zero_points], dtype)
    ours = pack(codes, codes.new_ones((len(codes), 1), dtype=dtype)).codes
    return torch.equal(theirs.as_strided(ours.shape, ours.stride()).cpu(), ours)


def rival_gemm(x: Tensor) -> Callable[[Int4Weight], Tensor] | None:
    """Return Machete's GEMM of `x`, as a function of one of our weights. None means that this GPU cannot run it."""
    if not current_platform.is_device_capability(90):
        return None
    return lambda weight: gemm(x, weight.codes.view(weight.k // _CODES_PER_WORD, -1), weight.scales, weight.offsets)
