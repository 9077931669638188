"""Random values for an engine's AWQ, GPTQ and compressed-tensors weights, after it has repacked them for its kernel.

Machete, Marlin and Humming only reorder codes. So codes that are all drawn alike need no knowledge of that order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_NAMES = (
    ("qweight", "scales", "qzeros"),
    ("weight_packed", "weight_scale", "weight_zero_point"),
    ("weight", "weight_scale", "zero_point"),  # Humming's, whatever the checkpoint was
)
_PREFIXES = ("", "w13_", "w2_")
_WORD_BITS, _WORDS_AT_ONCE = 32, 1 << 21
_DEVIATIONS = 3
"""The largest code is this many standard deviations from the middle one, as in a group of trained weights."""


class IntegerWeight(NamedTuple):
    """The parameters of one weight whose codes are packed in int32 words."""

    prefix: str
    """The start of the parameters' names. It is empty in a dense layer."""
    bits: int
    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None
    """Packed like the codes, or for Machete -scale * zero point."""

    def multiply(self, factor: float) -> None:
        """Multiply the weight that the parameters stand for by `factor`, in place."""
        for each in (self.scales, self.zero_points):
            if each is not None and each.is_floating_point():
                each.data.mul_(factor)


def integer_weights(layer: torch.nn.Module) -> Iterator[IntegerWeight]:
    """Yield the packed weights among a layer's own parameters."""
    own = dict(layer.named_parameters(recurse=False))
    elements = getattr(layer, "input_size_per_partition", 0) * getattr(layer, "output_size_per_partition", 0)
    for prefix in _PREFIXES:
        for codes, scales, zero_points in ([own.get(prefix + name) for name in names] for names in _NAMES):
            if codes is not None and codes.dtype == torch.int32 and scales is not None and scales.element_size() > 1:
                has_bytes = elements and codes.numel() * _WORD_BITS >= 8 * elements
                yield IntegerWeight(prefix, 8 if has_bytes else 4, codes, scales, zero_points)


def fill_integer_weight(weight: IntegerWeight, size: float, generator: torch.Generator) -> None:
    """Fill a weight so that its values have a mean of zero, and a standard deviation near `size`."""
    middle, scales = 1 << (weight.bits - 1), weight.scales.data
    spread, device = (middle - 1) / _DEVIATIONS, scales.device
    for piece in weight.codes.data.split(max(1, _WORDS_AT_ONCE // weight.codes.data[0].numel())):
        codes = torch.randn(*piece.shape, _WORD_BITS // weight.bits, generator=generator, device=device).mul_(spread)
        piece.copy_(_packed(codes.round_().clamp_(1 - middle, middle - 1).add_(middle), weight.bits))
    scales.uniform_(0.5, 1.5, generator=generator).mul_(size / spread)
    if weight.zero_points is None:
        return
    if (zero_points := weight.zero_points.data).is_floating_point():
        zero_points.copy_(-middle * scales)
    else:
        zero_points.copy_(_packed(torch.full((_WORD_BITS // weight.bits,), middle, device=device), weight.bits))


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Return the int32 words that hold the codes along the last dimension."""
    shifts = torch.arange(0, _WORD_BITS, bits, device=codes.device)
    return (codes.long() << shifts).sum(-1).int()
