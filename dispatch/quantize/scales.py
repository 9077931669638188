"""Reading the scales of FP8 tensors, in whichever dtype a checkpoint or a caller has them."""

import torch
from torch import Tensor

from tuning_tables import InputError


def read_scales(scales: Tensor, name: str) -> Tensor:
    """Return the scales' values in fp32. `uint8` holds E8M0 exponents, and other integers raise InputError."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    if not scales.is_floating_point():
        raise InputError(f"{name} is {scales.dtype}; scales are floating point, or E8M0 exponents in uint8")
    return scales.float()
