"""The layout in which both engines give token scales to DeepGEMM, and vLLM to FlashInfer."""

from torch import Tensor

from tuning_tables.weight_formats import SCALE_PADDING


def tma_aligned(scales: Tensor) -> Tensor:
    """Return [M, K / 128] scales token-fastest, with M padded to a multiple of 16 bytes. It copies only if it must."""
    m = scales.shape[0]
    strides = (1, m + -m % SCALE_PADDING)
    return scales if scales.stride() == strides else scales.new_empty_strided(scales.shape, strides).copy_(scales)
