"""The layout of int4 experts, which is the one that vLLM keeps for its Humming kernel with 16-bit activations.

| Tensor | Shape | Order |
|---|---|---|
| `codes` | [experts, K / 16, 2 * rows] of int32 | Marlin's, which `marlin.py` describes |
| `scales` | [experts, groups, rows] | Marlin's for groups, even if there is only one |
| `zero_points` | [experts, groups, rows / 8] of int32, or None | That of the scales, with 4 bits each |

So the experts that an engine keeps for Marlin differ only in their zero points, which `with_marlin_zero_points` orders.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tuning_tables import InputError
from tuning_tables.keys import DEFAULT_GROUP_SIZE, Dims
from tuning_tables.weight_formats import GROUP_SIZES, MARLIN_ROWS

from .marlin import PER_WORD, WORDS_PER_ROW, pack_codes, pack_zero_points, permute_groups, sizes_of, unpack_codes
from .nibbles import values_of, words_of
from .packing import MIDDLE_CODE, OPS_BY_DTYPE, Int4Weight, check_weight, grouping_dims, pack, unpack


class Int4Experts(NamedTuple):
    """One GEMM's weights for all experts, as `dispatch.moe` takes them. `pack_experts` makes them."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of experts, and the rows and columns of each one's weight."""
        return sizes_of(self.codes)

    @property
    def group_size(self) -> int:
        return self.sizes[2] // self.scales.shape[1]

    @property
    def dims(self) -> Dims:
        """The dimensions that their grouping adds to a key."""
        return grouping_dims(self.group_size, self.zero_points is not None)

    def chosen(self, experts: Tensor | slice) -> "Int4Experts":
        """Return some of the experts."""
        zero_points = None if self.zero_points is None else self.zero_points[experts]
        return Int4Experts(self.codes[experts], self.scales[experts], zero_points)

    def with_marlin_zero_points(self) -> "Int4Experts":
        """Return the experts as an engine keeps them for Marlin. Only the zero points are copied."""
        if self.zero_points is None:
            return self
        return self._replace(zero_points=pack_zero_points(permute_groups(values_of(self.zero_points))))


def pack_experts(weights: Sequence[Int4Weight]) -> Int4Experts:
    """Pack one weight of each expert. For w13, `concatenate` each expert's gate and up first.

    The scales of groups above 128 are repeated. If only some experts have zero points, the others get 8.
    """
    if isinstance(weights, Int4Weight) or not isinstance(weights, Sequence) or not weights:
        raise InputError("pack_experts takes a list with an Int4Weight for each expert")
    for each in weights:
        check_weight(each)
    if len({(each.n, each.k, each.dtype, each.group_size, each.codes.device) for each in weights}) != 1:
        raise InputError("int4 experts must all have the same shape, dtype, group size and device")
    if (first := weights[0]).n % MARLIN_ROWS:
        raise InputError(f"an int4 expert's rows must be a multiple of {MARLIN_ROWS}, and are {first.n}")
    repeats = first.group_size // math.gcd(first.group_size, DEFAULT_GROUP_SIZE)

    def in_bands(values: Tensor) -> Tensor:
        return permute_groups(values.t().repeat_interleave(repeats, 0))

    def packed(weight: Int4Weight) -> tuple[Tensor, Tensor, Tensor]:
        codes, scales, zero_points = unpack(weight)
        centres = codes.new_full(scales.shape, MIDDLE_CODE) if zero_points is None else zero_points
        return pack_codes(codes), in_bands(scales), words_of(in_bands(centres))

    codes, scales, zero_points = map(torch.stack, zip(*map(packed, weights), strict=True))
    return Int4Experts(codes, scales, zero_points if any(each.has_zero_points for each in weights) else None)


def unpack_experts(codes: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> list[Int4Weight]:
    """Return each expert's weight, from the tensors of `pack_experts`."""
    check_experts(experts := Int4Experts(codes, scales, zero_points))
    parts = (_in_rows(experts.chosen(slice(at, at + 1))) for at in range(len(codes)))
    return [pack(values[0], factors[0], None if centres is None else centres[0]) for values, factors, centres in parts]


def dequantize_packed(experts: Int4Experts) -> Tensor:
    """Return the matrices [experts, rows, K] that packed experts stand for, rounded once to their scales' type."""
    codes, scales, zero_points = _in_rows(experts)
    centres = MIDDLE_CODE if zero_points is None else zero_points[..., None]
    groups = codes.reshape(*scales.shape, -1).float()
    return ((groups - centres) * scales[..., None]).flatten(2).to(scales.dtype)


def check_experts(experts: Int4Experts) -> None:
    """Raise InputError unless the tensors have the shapes and types that `pack_experts` gives."""
    codes, scales, zero_points = experts
    if codes.dtype == torch.int32 and scales.dtype in OPS_BY_DTYPE and codes.dim() == scales.dim() == 3:
        (count, rows, k), groups = experts.sizes, scales.shape[1]
        words = (count, groups, rows // PER_WORD)
        if (
            codes.numel()
            and codes.shape[2] % (MARLIN_ROWS * WORDS_PER_ROW) == 0
            and scales.shape == (count, groups, rows)
            and any(groups * size == k for size in GROUP_SIZES)
            and (zero_points is None or (zero_points.dtype == torch.int32 and zero_points.shape == words))
        ):
            return
    given = ", ".join(f"{each.dtype} {list(each.shape)}" for each in experts if each is not None)
    raise InputError(f"these are not from dispatch.int4.pack_experts: {given}")


def _in_rows(experts: Int4Experts) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the codes [experts, rows, K], and the scales and any zero points [experts, rows, groups]."""
    codes, scales, zero_points = experts
    centres = None if zero_points is None else permute_groups(values_of(zero_points)).mT
    return unpack_codes(codes), permute_groups(scales).mT, centres
