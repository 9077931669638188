"""The layout of an int4 weight. Each element stands for (code - zero point) * scale, and a code is 0 to 15.

The three tensors hold the same bytes as those that vLLM's Machete kernel keeps, so both kernels can run on one copy.

| Tensor | Shape | Content |
|---|---|---|
| `codes` | [K / 64, 8 * N] of int32 | Atoms of 512 bytes, as [K / 64][N / 16] |
| `scales` | [groups, N] | In the activations' type |
| `offsets` | [groups, N], or None | -scale * zero point, rounded to that type. Without them, every zero point is 8 |

An atom is 16 rows by 64 of K, in the order in which a warp hands them to the tensor cores. Its upper row r and its
lower row r + 8 make a pair. Its bytes are [pair 8][lane 4][step 4][element 2][half 2], and a byte's low four bits are
the upper row's. A code's place along K is 16 * step + 8 * half + 2 * lane + element.

A weight may have the second layout instead, which `marlin.py` describes. The shapes of its tensors tell which.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuning_tables import InputError, Op, WeightKey
from tuning_tables.keys import DEFAULT_GROUP_SIZE, Dims, canonical_dims
from tuning_tables.ops import marlin_op
from tuning_tables.weight_formats import (
    ATOM_K,
    ATOM_ROWS,
    GROUP_SIZES,
    INT4_BF16,
    INT4_MARLIN_BF16,
    MARLIN_K,
    MARLIN_ROWS,
)

from . import marlin

OPS_BY_DTYPE = {torch.bfloat16: Op.INT4_BF16, torch.float16: Op.INT4_FP16}
MIDDLE_CODE, LARGEST_CODE = 8, 15
WORDS_PER_ROW = ATOM_K // 8
"""The int32 words that hold the 64 codes of one row of an atom."""
_SCALE_LIMIT = 2.0**27
"""The GEMM kernel multiplies a bf16 scale by 2^101, which must not overflow."""


def grouping_dims(group_size: int, zero_points: bool) -> Dims:
    """Return the dimensions of the key of a weight that is grouped like this. Groups of 128 and more share a key."""
    return canonical_dims({"group_size": min(group_size, DEFAULT_GROUP_SIZE), "zero_points": int(zero_points)})


class Int4Weight(NamedTuple):
    """A weight [N, K] in int4, with its scales and any zero points. The functions of `dispatch.int4` make one."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None

    @property
    def n(self) -> int:
        return self.scales.shape[1]

    @property
    def k(self) -> int:
        return self.codes.shape[0] * (MARLIN_K if self.is_marlin else ATOM_K)

    @property
    def is_marlin(self) -> bool:
        """Whether it has Marlin's layout, and not Machete's."""
        return self.codes.shape[1] == marlin.WORDS_PER_ROW * self.n and self.n % MARLIN_ROWS == 0

    @property
    def op(self) -> Op:
        """The op of its plain GEMM."""
        return marlin_op(OPS_BY_DTYPE[self.dtype]) if self.is_marlin else OPS_BY_DTYPE[self.dtype]

    @property
    def dtype(self) -> torch.dtype:
        """The type of its scales, and of the activations that can hit: bf16 or fp16."""
        return self.scales.dtype

    @property
    def group_size(self) -> int:
        """How many elements of a row share a stored scale. For whole channels it is K."""
        return self.k // self.scales.shape[0]

    @property
    def has_zero_points(self) -> bool:
        return self.offsets is not None

    @property
    def key(self) -> WeightKey:
        """The key that its GEMM is looked up under."""
        dims = grouping_dims(self.group_size, self.has_zero_points)
        return WeightKey(self.op, self.n, self.k, dims=dims)

    def to(self, device: Any) -> "Int4Weight":
        """Return the weight on another device."""
        offsets = None if self.offsets is None else self.offsets.to(device=device)
        return Int4Weight(self.codes.to(device=device), self.scales.to(device=device), offsets)


def check_weight(weight: object) -> None:
    """Raise InputError unless this is a well-formed `Int4Weight`."""
    if not isinstance(weight, Int4Weight):
        raise InputError(f"the weight must be an Int4Weight from dispatch.int4, not a {type(weight).__name__}")
    codes, scales, offsets = weight
    if not all(isinstance(each, Tensor) and each.dim() == 2 for each in (codes, scales)):
        raise InputError("the codes and the scales of an Int4Weight are matrices")
    check_dtype(weight.dtype)
    check_shape(n := weight.n, k := weight.k)
    has_layout = weight.is_marlin or codes.shape[1] == WORDS_PER_ROW * n
    if codes.dtype != torch.int32 or not has_layout or codes.device != scales.device:
        raise InputError(f"with these scales, the codes must be int32 [K / 64, {WORDS_PER_ROW * n}] on {scales.device}")
    if not (groups := scales.shape[0]) or k % groups:
        raise InputError(f"K={k} is not a multiple of the {groups} groups of scales")
    stored_group_size(int(k // groups), k)
    if offsets is None:
        return
    found = isinstance(offsets, Tensor) and (offsets.shape, offsets.dtype, offsets.device)
    width = n // marlin.PER_WORD
    if weight.is_marlin and found != ((groups, width), torch.int32, scales.device):
        raise InputError(f"in Marlin's layout, the offsets must be int32 [{groups}, {width}] on {scales.device}")
    if not weight.is_marlin and found != (scales.shape, scales.dtype, scales.device):
        raise InputError("the offsets of an Int4Weight must have the shape, dtype and device of its scales")


def check_dtype(dtype: torch.dtype) -> None:
    """Raise InputError unless an int4 weight can have scales of this type."""
    if dtype not in OPS_BY_DTYPE:
        raise InputError(f"an int4 weight's dtype must be torch.bfloat16 or torch.float16, not {dtype}")


def check_shape(n: int, k: int, is_marlin: bool = False) -> None:
    """Raise InputError unless an int4 weight can have this shape."""
    weight_format = INT4_MARLIN_BF16 if is_marlin else INT4_BF16
    if fault := weight_format.shape_fault(n, k) if min(n, k) > 0 else "an int4 weight cannot be empty":
        raise InputError(f"{fault}, and this weight is {n} x {k}")


def stored_group_size(group_size: int, k: int) -> int:
    """Return the size of the groups that are stored for groups of this size. -1 stands for a whole channel.

    Stored groups divide K. So where the last group is short, smaller groups repeat the scales.
    """
    if type(group_size) is int:
        if group_size in (-1, k):
            return k
        if group_size in GROUP_SIZES or (group_size > 0 and group_size % DEFAULT_GROUP_SIZE == 0):
            common = k if group_size > k else math.gcd(group_size, k)
            return common if common == k or common % DEFAULT_GROUP_SIZE == 0 else min(common, ATOM_K)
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

    upper, lower = codes.to(torch.uint8).reshape(n // ATOM_ROWS, 2, 8, k // ATOM_K, 4, 2, 4, 2).unbind(1)
    words = (upper | lower << 4).permute(2, 0, 1, 5, 3, 6, 4).reshape(k // ATOM_K, -1).view(torch.int32)
    source = torch.arange(0, k, stored, device=codes.device) // size
    scales = scales.t()[source].contiguous()
    offsets = None if zero_points is None else (-scales * zero_points.t()[source].to(dtype)).contiguous()
    if offsets is not None and not offsets.isfinite().all():
        raise InputError(f"each scale of an int4 weight times its zero point must be finite in {dtype}")
    return Int4Weight(words, scales, offsets)


def to_marlin(weight: Int4Weight) -> Int4Weight:
    """Return the same weight in Marlin's layout."""
    codes, scales, zero_points = unpack(weight)
    check_shape(weight.n, weight.k, is_marlin=True)
    return Int4Weight(*marlin.pack(codes, scales.t(), None if zero_points is None else zero_points.t()))


def concatenate(weights: Sequence[Int4Weight]) -> Int4Weight:
    """Join weights along N, such as q, k and v, or a gate and up."""
    for each in weights:
        check_weight(each)
    if len({(each.key._replace(n=0), each.group_size, each.codes.device) for each in weights}) != 1:
        raise InputError("only int4 weights with the same K, dtype, grouping, layout and device can be joined")
    return Int4Weight(*(torch.cat(parts, 1) for parts in zip(*weights, strict=True) if parts[0] is not None))


def unpack(weight: Int4Weight) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return a weight's codes [N, K], and its scales and any zero points [N, groups], for its stored `group_size`.

    In Machete's layout, a group whose scale is 0 gets a zero point of 0.
    """
    check_weight(weight)
    if weight.is_marlin:
        codes, scales, zero_points = marlin.unpack(*weight)
        return codes, scales.t(), None if zero_points is None else zero_points.t()
    words, scales, offsets = weight
    atoms = words.contiguous().view(torch.uint8).reshape(words.shape[0], -1, 8, 4, 4, 2, 2)
    pairs = atoms.permute(1, 2, 0, 4, 6, 3, 5)
    codes = torch.stack((pairs & 15, pairs >> 4), 1).reshape(weight.n, weight.k)
    if offsets is None:
        return codes, scales.t(), None
    zero_points = (-offsets.float() / scales.float()).where(scales != 0, 0).round()
    return codes, scales.t(), zero_points.to(torch.uint8).t()
