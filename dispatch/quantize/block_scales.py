"""Giving each element of a matrix the scale of its block."""

from torch import Tensor

from tuning_tables.ops import SCALE_BLOCK


def spread_groups(scales: Tensor, matrix: Tensor) -> Tensor:
    """From one scale for each 1 x 128 elements."""
    return scales.repeat_interleave(SCALE_BLOCK, 1)[:, : matrix.shape[1]]


def spread_blocks(scales: Tensor, matrix: Tensor) -> Tensor:
    """From one scale for each 128 x 128 elements."""
    return spread_groups(scales.repeat_interleave(SCALE_BLOCK, 0)[: matrix.shape[0]], matrix)
