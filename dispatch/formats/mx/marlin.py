"""Marlin's layout of MXFP4 experts. SGLang 1.0 keeps gpt-oss's weights in it on Hopper.

| Tensor | Shape | Order |
|---|---|---|
| Elements | [experts, K / 16, 2 * rows] of int32 | That of int4's codes, which `int4/marlin.py` describes |
| Scales | [experts, K / 32, rows] of E8M0 | Each 64 rows are [pair 8][block / 2][lower 2][block % 2] |
| Biases | [experts, rows] of bf16 | That of `permute_channels` |

w13 has the gate's rows and then up's. The functions here have the names of those in `swizzle.py`.
"""

import torch
from torch import Tensor

from tuning_tables import InputError
from tuning_tables.weight_formats import MARLIN_ROWS, MX_BLOCK

from ..int4.marlin import WORDS_PER_ROW, pack_codes, permute_groups, sizes_of, unpack_codes
from ..int4.nibbles import values_of, words_of
from .quantize import SCALE_DTYPES, e2m1_values, powers_of


def pack_experts(elements: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return Marlin's tensors for uint8 elements [experts, rows, K / 2] and scales [experts, rows, K / 32]."""
    words = torch.stack([pack_codes(values_of(expert)) for expert in elements])
    return words, _swap_in_fours(permute_groups(scales.view(torch.uint8).mT)).view(torch.float8_e8m0fnu)


def unpack_experts(words: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Undo `pack_experts`."""
    return words_of(unpack_codes(words)).view(torch.uint8), _scales_in_rows(scales).contiguous()


def dequantize_packed(words: Tensor, scales: Tensor) -> Tensor:
    """Return packed experts as fp32 [experts, rows, K]."""
    blocks = torch.unflatten(e2m1_values(unpack_codes(words)), 2, (-1, MX_BLOCK))
    return (blocks * powers_of(_scales_in_rows(scales))[..., None]).flatten(2)


def read_shape(words: Tensor, scales: Tensor) -> tuple[int, int, int]:
    """Return the experts, rows and K of packed experts. Raises InputError unless `pack_experts` gives such tensors."""
    if words.dtype == torch.int32 and words.dim() == 3 and words.numel() and scales.dtype in SCALE_DTYPES:
        count, rows, k = sizes_of(words)
        is_whole = words.shape[2] % (MARLIN_ROWS * WORDS_PER_ROW) == k % MX_BLOCK == 0
        if is_whole and scales.shape == (count, k // MX_BLOCK, rows):
            return count, rows, k
    raise InputError(f"MXFP4 experts {list(words.shape)} with scales {list(scales.shape)} are not in Marlin's layout")


def _scales_in_rows(scales: Tensor) -> Tensor:
    return permute_groups(_swap_in_fours(scales.view(torch.uint8))).mT


def _swap_in_fours(values: Tensor) -> Tensor:
    """Swap the middle two of each four values, which turns the order of int4's scales into that of MXFP4's."""
    return values.reshape(-1, 2, 2).mT.reshape(values.shape)
