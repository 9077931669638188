"""The layout of an int4 weight. Each element stands for (code - zero point) * scale, and a code is 0 to 15.

The packed tensor is uint8, shaped [K / 128 rounded up, N / 16, bytes of an atom]. An atom is 16 rows by 128 of K, in
the order in which a warp hands them to the tensor cores. Its upper row r and its lower row r + 8 make a pair.

| Bytes | Content |
|---|---|
| 1024 | Codes, as [part 2][pair 8][lane 4][step 4][element 2][half 2]. A byte's low four bits are the upper row's |
| 32 for each group | Scales in bf16 or fp16, as [group][pair 8][row 2] |
| 16 for each group | Any zero points, a byte each, in the same order. Without them, every zero point is 8 |

A code's place along K is 64 * part + 16 * step + 8 * half + 2 * lane + element.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tuning_tables import InputError, Op, WeightKey
from tuning_tables.keys import Dims, canonical_dims
from tuning_tables.weight_formats import ATOM_K, ATOM_ROWS, GROUP_SIZES, INT4_BF16

OPS_BY_DTYPE = {torch.bfloat16: Op.INT4_BF16, torch.float16: Op.INT4_FP16}
MIDDLE_CODE, LARGEST_CODE = 8, 15
_CODE_BYTES = ATOM_ROWS * ATOM_K // 2
_SCALE_LIMIT = 2.0**27
"""The GEMM kernel multiplies a bf16 scale by 2^101, which must not overflow."""


def grouping_dims(group_size: int, zero_points: bool) -> Dims:
    """Return the dimensions of the key of a weight that is grouped like this."""
    return canonical_dims({"group_size": group_size, "zero_points": int(zero_points)})


_GROUPINGS = {
    INT4_BF16.with_dims(grouping_dims(*each)).atom_bytes: each for each in product(GROUP_SIZES, (False, True))
}
"""The group size, and whether there are zero points, by the size of an atom."""


class Int4Weight(NamedTuple):
    """A weight [N, K] in int4, with its scales and any zero points. The functions of `dispatch.int4` make one."""

    packed: Tensor
    k: int
    dtype: torch.dtype
    """The type of its scales, and of the activations that can hit: bf16 or fp16."""

    @property
    def n(self) -> int:
        return self.packed.shape[1] * ATOM_ROWS

    @property
    def group_size(self) -> int:
        """How many elements of a row share a stored scale. A larger group is stored as several of 128."""
        return _GROUPINGS[self.packed.shape[2]][0]

    @property
    def has_zero_points(self) -> bool:
        return _GROUPINGS[self.packed.shape[2]][1]

    @property
    def key(self) -> WeightKey:
        """The key that its GEMM is looked up under."""
        dims = grouping_dims(self.group_size, self.has_zero_points)
        return WeightKey(OPS_BY_DTYPE[self.dtype], self.n, self.k, dims=dims)

    def to(self, device: Any) -> "Int4Weight":
        """Return the weight on another device."""
        return Int4Weight(self.packed.to(device=device), self.k, self.dtype)


def check_weight(weight: object) -> None:
    """Raise InputError unless this is a well-formed `Int4Weight`."""
    if not isinstance(weight, Int4Weight):
        raise InputError(f"the weight must be an Int4Weight from dispatch.int4, not a {type(weight).__name__}")
    packed, k, dtype = weight
    check_dtype(dtype)
    is_bytes = isinstance(packed, Tensor) and packed.dtype == torch.uint8 and packed.dim() == 3
    if not is_bytes or packed.shape[2] not in _GROUPINGS or packed.shape[0] != -(-k // ATOM_K):
        raise InputError(f"this is not the packed tensor of an int4 weight with K={k}")
    check_shape(weight.n, k)


def check_dtype(dtype: torch.dtype) -> None:
    """Raise InputError unless an int4 weight can have scales of this type."""
    if dtype not in OPS_BY_DTYPE:
        raise InputError(f"an int4 weight's dtype must be torch.bfloat16 or torch.float16, not {dtype}")


def check_shape(n: int, k: int) -> None:
    """Raise InputError unless an int4 weight can have this shape."""
    if fault := INT4_BF16.shape_fault(n, k) if min(n, k) > 0 else "an int4 weight cannot be empty":
        raise InputError(f"{fault}, and this weight is {n} x {k}")


def stored_group_size(group_size: int, k: int) -> int:
    """Return the size of the groups that are stored for groups of this size. -1 stands for a whole channel."""
    if type(group_size) is int:
        if group_size in GROUP_SIZES:
            return group_size
        if group_size in (-1, k) or (group_size > 0 and group_size % ATOM_K == 0):
            return ATOM_K
    raise InputError(f"an int4 group is 32, 64, a multiple of 128 or a whole channel, not {group_size!r} of K={k}")


def pack(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    group_size: int | None = None,
    dtype: torch.dtype | None = None,
) -> Int4Weight:
    """Pack integer codes [N, K], with scales and any integer zero points [N, groups].

    `group_size` is needed only if the last group is short. The scales are rounded to `dtype`, if one is given.
    """
    check_dtype(dtype := dtype or scales.dtype)
    if codes.dim() != 2 or scales.dim() != 2 or not scales.is_floating_point() or not scales.numel():
        raise InputError("the codes of an int4 weight are a matrix, and its scales are a floating-point matrix")
    (n, k), groups = codes.shape, scales.shape[1]
    check_shape(n, k)
    if group_size is None and k % groups:
        raise InputError(f"K={k} is not a multiple of the {groups} groups of scales, so give group_size")
    size = k // groups if group_size is None else k if group_size == -1 else group_size
    stored, scales = stored_group_size(size, k), scales.detach().to(dtype)
    for name, each in (("scales", scales), ("zero points", zero_points)):
        if each is not None and (each.shape != (n, -(-k // size)) or each.device != codes.device):
            wanted = f"[{n}, {-(-k // size)}] on {codes.device}"
            raise InputError(f"the {name} must be {wanted}, not {list(each.shape)} on {each.device}")
    for name, each in (("codes", codes), ("zero points", zero_points)):
        if each is not None and (each.is_floating_point() or each.min() < 0 or each.max() > LARGEST_CODE):
            raise InputError(f"the {name} of an int4 weight are integers from 0 to {LARGEST_CODE}")
    if not (scales.float().abs() < _SCALE_LIMIT).all():
        raise InputError(f"the scales of an int4 weight must be finite in {dtype}, and below 2^27")

    slices, atoms = -(-k // ATOM_K), n // ATOM_ROWS
    padded = pad(codes.to(torch.uint8), (0, -k % ATOM_K), value=MIDDLE_CODE)
    upper, lower = padded.reshape(atoms, 2, 8, slices, 2, 4, 2, 4, 2).unbind(1)
    pieces = [(upper | lower << 4).permute(2, 0, 3, 1, 6, 4, 7, 5)]
    source = (torch.arange(0, slices * ATOM_K, stored, device=codes.device) // size).clamp(max=groups - 1)
    for each in (scales, *(() if zero_points is None else (zero_points.to(torch.uint8),))):
        pieces.append(each[:, source].reshape(atoms, 2, 8, slices, -1).permute(3, 0, 4, 2, 1))
    return Int4Weight(torch.cat([each.reshape(slices, atoms, -1).view(torch.uint8) for each in pieces], 2), k, dtype)


def concatenate(weights: Sequence[Int4Weight]) -> Int4Weight:
    """Join weights along N, such as q, k and v, or a gate and up."""
    for each in weights:
        check_weight(each)
    if len({(each.key._replace(n=0), each.packed.device) for each in weights}) != 1:
        raise InputError("only int4 weights with the same K, dtype, grouping and device can be joined")
    return weights[0]._replace(packed=torch.cat([each.packed for each in weights], 1))


def unpack(weight: Int4Weight) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return a weight's codes [N, K], and its scales and any zero points [N, groups], for its stored `group_size`."""
    check_weight(weight)
    (packed, k, dtype), n, size = weight, weight.n, weight.group_size
    zero_points_at = _CODE_BYTES + 2 * ATOM_ROWS * ATOM_K // size

    def by_row(of_groups: Tensor) -> Tensor:
        return torch.unflatten(of_groups, 2, (-1, 8, 2)).permute(1, 4, 3, 0, 2).reshape(n, -1)[:, : -(-k // size)]

    pairs = packed[..., :_CODE_BYTES].unflatten(2, (2, 8, 4, 4, 2, 2)).permute(1, 3, 0, 2, 5, 7, 4, 6)
    codes = torch.stack((pairs & 15, pairs >> 4), 1).reshape(n, -1)[:, :k]
    scales = packed[..., _CODE_BYTES:zero_points_at].clone(memory_format=torch.contiguous_format).view(dtype)
    return codes, by_row(scales), by_row(packed[..., zero_points_at:]) if weight.has_zero_points else None
