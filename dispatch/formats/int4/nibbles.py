"""Packing 4-bit values into int32 words, as Marlin's and Humming's layouts and the checkpoints do."""

import torch
from torch import Tensor


def words_of(values: Tensor) -> Tensor:
    """Return int32 words that hold 4-bit values along the last dimension, lowest first."""
    values = values.to(torch.uint8)
    return (values[..., ::2] | values[..., 1::2] << 4).contiguous().view(torch.int32)


def values_of(words: Tensor) -> Tensor:
    """Return the 4-bit values that `words_of` packed into these words."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)
