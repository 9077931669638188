"""Reading FP8 scales from any dtype that holds them, and expanding block scales to one for each element."""

import torch
from torch import Tensor

from tuning_tables import InputError
from tuning_tables.weight_formats import SCALE_BLOCK


def read_scales(scales: Tensor, name: str) -> Tensor:
    """Return the scales' values in fp32. `uint8` holds E8M0 exponents, and other integers raise InputError."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    if not scales.is_floating_point():
        raise InputError(f"{name} is {scales.dtype}; scales are floating point, or E8M0 exponents in uint8")
    return scales.float()


def spread_groups(scales: Tensor, matrix: Tensor) -> Tensor:
    """Return a scale for each element of `matrix`, given one for each 1 x 128 elements."""
    return scales.repeat_interleave(SCALE_BLOCK, 1)[:, : matrix.shape[1]]


def spread_blocks(scales: Tensor, matrix: Tensor) -> Tensor:
    """Return a scale for each element of `matrix`, given one for each 128 x 128 elements."""
    return spread_groups(scales.repeat_interleave(SCALE_BLOCK, 0)[: matrix.shape[0]], matrix)
