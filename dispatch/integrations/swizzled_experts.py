"""Reading the tensors that an engine keeps for OpenAI's Triton kernels, which run gpt-oss's MXFP4 experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuning_tables import InputError

from ..formats.mx.swizzle import unpack_experts
from ..formats.mx.swizzled_shapes import values_shape

OTHER_SWIZZLE = "this release of triton_kernels swizzles its weights in another way on this GPU"


def stored_bytes(wrapped: Any) -> Tensor:
    """Return the memory of a triton_kernels tensor, which holds it transposed."""
    data: Tensor = wrapped.storage.data
    return data.mT


def stored_elements(wrapped: Any) -> Tensor:
    """Return the `stored_bytes` of a weight, as a view without any padding."""
    data, (_, k, rows) = stored_bytes(wrapped), wrapped.shape
    lines, width = values_shape(rows, k)
    return data if data.shape[1:] == (lines, width) else data[:, :lines, :width]


def swizzles_as_we_do(swizzle: Callable[[Tensor, Tensor], tuple[Any, Any, Any]]) -> bool:
    """Return whether an engine's `_swizzle_mxfp4` gives our layout. A layout's name would not show a change.

    The engines pad the scales with different values, which only ever multiply zeros.
    """
    generator = torch.Generator().manual_seed(0)
    sample = [
        torch.randint(256, (2, 320, size), dtype=torch.uint8, generator=generator, device="cpu") for size in (96, 6)
    ]
    values, _, scales = swizzle(*sample)
    try:
        return all(map(torch.equal, unpack_experts(stored_elements(values), stored_bytes(scales)), sample))
    except InputError:
        return False
