"""The order of an int4 weight's values in Marlin's layout, which both engines keep for their Marlin kernels.

| Tensor | Shape | Content |
|---|---|---|
| `codes` | [K / 16, 2 * N] of int32 | Atoms of 512 bytes, as [K / 16][N / 64] |
| `scales` | [groups, N] | Each 64 are [pair 8][block 4][lower 2]. Whole channels have the order of `permute_channels` |
| `offsets` | [groups, N / 8] of int32, or None | The zero points, of 4 bits each. Each 64 are [pair][lower][block] |

An atom is 64 rows by 16 of K. Its codes are [pair 8][lane 4][block 4][element 2][lower 2][half 2], from the low bits
up. A code's row is 16 * block + 8 * lower + pair, and its place along K is 8 * half + 2 * lane + element.
"""

from torch import Tensor

from tuning_tables.weight_formats import MARLIN_K, MARLIN_ROWS

from .nibbles import values_of, words_of

PER_WORD = 8
"""The codes or zero points in an int32."""
WORDS_PER_ROW = MARLIN_K // PER_WORD
"""The int32 words that hold the 16 codes of one row of an atom."""


def pack(codes: Tensor, scales: Tensor, zero_points: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return Marlin's three tensors for codes [N, K], with scales and any zero points [groups, N]."""
    scales = _permute_scales(scales)
    if zero_points is not None:
        zero_points = pack_zero_points(zero_points)
    return pack_codes(codes), scales, zero_points


def unpack(words: Tensor, scales: Tensor, zero_points: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the arguments of `pack` that give these tensors."""
    scales = _permute_scales(scales)
    if zero_points is not None:
        zero_points = unpack_zero_points(zero_points)
    return unpack_codes(words), scales, zero_points


def pack_codes(codes: Tensor) -> Tensor:
    """Return the words [K / 16, 2 * N] that hold 4-bit codes [N, K]."""
    n, k = codes.shape
    atoms = codes.reshape(n // MARLIN_ROWS, 4, 2, 8, k // MARLIN_K, 2, 4, 2).permute(4, 0, 3, 6, 1, 7, 2, 5)
    return words_of(atoms.reshape(k // MARLIN_K, -1))


def unpack_codes(words: Tensor) -> Tensor:
    """Undo `pack_codes`, for one weight or for a stack of them."""
    *stack, steps, width = words.shape
    atoms = values_of(words).reshape(-1, steps, width // (WORDS_PER_ROW * MARLIN_ROWS), 8, 4, 4, 2, 2, 2)
    return atoms.permute(0, 2, 5, 7, 3, 1, 8, 4, 6).reshape(*stack, -1, steps * MARLIN_K)


def sizes_of(words: Tensor) -> tuple[int, int, int]:
    """Return the number of weights in a stack from `pack_codes`, and the rows and columns of each."""
    count, steps, width = words.shape
    return count, width // WORDS_PER_ROW, steps * MARLIN_K


def pack_zero_points(zero_points: Tensor) -> Tensor:
    """Return the words [..., N / 8] that hold zero points [..., N]."""
    return words_of(zero_points.reshape(-1, 4, 2, 8).transpose(1, 3).reshape(zero_points.shape))


def unpack_zero_points(words: Tensor) -> Tensor:
    """Undo `pack_zero_points`."""
    return values_of(words).reshape(-1, 8, 2, 4).transpose(1, 3).reshape(*words.shape[:-1], -1)


def permute_groups(values: Tensor) -> Tensor:
    """Convert values [..., N] to or from the order of the scales of groups."""
    return _transposed(values, 8, 8)


def permute_channels(values: Tensor) -> Tensor:
    """Convert a value for each channel to or from Marlin's order: of whole channels' scales, and of vLLM's bias."""
    return _transposed(values, 4, 4, 2)


def _permute_scales(scales: Tensor) -> Tensor:
    """Convert scales [groups, N] to or from Marlin's order."""
    return permute_channels(scales) if len(scales) == 1 else permute_groups(scales)


def _transposed(values: Tensor, *shape: int) -> Tensor:
    """Return the values with the first two axes swapped in each run of this shape."""
    return values.reshape(-1, *shape).transpose(1, 2).reshape(values.shape)
