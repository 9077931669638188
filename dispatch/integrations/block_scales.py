"""The layout in which both engines give token scales to DeepGEMM."""

from torch import Tensor

from tuning_tables.ops import SCALE_PADDING


def tma_aligned(scales: Tensor) -> Tensor:
    """A copy of [M, K / 128] scales, token-fastest, in columns a multiple of 16 bytes apart."""
    m = scales.shape[0]
    return scales.new_empty_strided(scales.shape, (1, m + -m % SCALE_PADDING)).copy_(scales)
