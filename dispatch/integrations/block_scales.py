"""The layout of block FP8 activation scales that DeepGEMM and FlashInfer require."""

from torch import Tensor

from tuning_tables.weight_formats import SCALE_PADDING


def tma_aligned(scales: Tensor) -> Tensor:
    """Return [M, K / 128] scales column-major, with each column padded to 16 bytes. Copy only if necessary."""
    m = scales.shape[0]
    strides = (1, m + -m % SCALE_PADDING)
    return scales if scales.stride() == strides else scales.new_empty_strided(scales.shape, strides).copy_(scales)
