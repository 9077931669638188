"""Converting a weight's zero points and its bias to an engine's `Int4Orders`, and back. Nothing else is copied."""

from torch import Tensor

from .marlin import pack_zero_points, permute_channels, permute_groups, unpack_zero_points
from .nibbles import values_of, words_of
from .orders import Int4Orders
from .packing import Int4Weight


def to_orders(orders: Int4Orders, weight: Int4Weight, bias: Tensor | None = None) -> tuple[Int4Weight, Tensor | None]:
    """Return a weight and its bias as an engine with these orders keeps them."""
    if orders.humming_zero_points and weight.offsets is not None:
        weight = weight._replace(offsets=words_of(permute_groups(unpack_zero_points(weight.offsets))))
    return weight, _other_bias(orders, bias)


def from_orders(orders: Int4Orders, weight: Int4Weight, bias: Tensor | None = None) -> tuple[Int4Weight, Tensor | None]:
    """Undo `to_orders`."""
    if orders.humming_zero_points and weight.offsets is not None:
        weight = weight._replace(offsets=pack_zero_points(permute_groups(values_of(weight.offsets))))
    return weight, _other_bias(orders, bias)


def _other_bias(orders: Int4Orders, bias: Tensor | None) -> Tensor | None:
    return permute_channels(bias) if orders.permuted_bias and bias is not None else bias
