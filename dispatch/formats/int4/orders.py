"""The orders in which engines keep the small tensors of a dense weight in Marlin's layout. This needs no torch."""

from typing import NamedTuple


class Int4Orders(NamedTuple):
    """How an engine's bias and zero points differ from those that `int4_linear` takes. Their shapes do not show it."""

    permuted_bias: bool = False
    """Whether the bias has the order of `marlin.permute_channels`, as in vLLM."""
    humming_zero_points: bool = False
    """Whether the zero points have the order of the scales, as in Humming."""


USUAL_ORDERS = Int4Orders()
