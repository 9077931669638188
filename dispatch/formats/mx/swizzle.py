"""The swizzled layout of MXFP4 experts. vLLM keeps gpt-oss's weights in it on Hopper, for OpenAI's Triton kernels.

The elements of a weight [rows, K] become bytes [rows / 4, 2 K]. Each block of 16 rows by 64 of K is 4 lines of 128
bytes, which hold 16 bytes for each lane of a warp. Those are four words, one for each `wgmma` of 16 along K, and a word
holds the four pairs of elements that the lane gives that `wgmma`. `_FIELDS` has the places of their bits.

The scales are padded with zeros to blocks of 256 rows by 128 of K. A block is 8 lines of 128 bytes, and line w has the
scales of the 16 rows from 16 w and of the 16 from 128 + 16 w. A word holds one lane's two rows, for 64 of K.
"""

import torch
from torch import Tensor
from torch.nn import functional

from tuning_tables import InputError
from tuning_tables.families.moe import SWIZZLED_MULTIPLE
from tuning_tables.weight_formats import MX_BLOCK

from .quantize import SCALE_DTYPES, e2m1_values, powers_of
from .swizzled_shapes import SCALE_ROWS, scales_shape, values_shape

_FIELDS = (((7, 6), (8, 12)), ((7, 3), (8, 9)), ((7, 0), (8, 6)), ((1, 13), (6, 9), (8, 11)))
"""For each pair of a word: masks of an e2m1 code's bits, each with how far left it lies in the code's half of the word.

A shift and a mask make a bf16x2 of each of the first three pairs. The fourth takes the bits that those leave.
"""
_BOTH_HALVES = 0x10001
_VALUE_AXES = (0, 1, 3, 5, 4, 8, 6, 7, 2)
"""From [expert, 16 rows, 8 rows, 2 rows, row, 64 of K, 16 of K, 8 of K, pair] to the order of the swizzled bytes."""
_SCALE_AXES = (0, 1, 3, 6, 2, 5, 7, 4)
"""From [expert, 256 rows, 128 rows, 16 rows, 8 rows, row, 64 of K, 32 of K] to the order of the swizzled scales."""


def pack_experts(elements: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return MXFP4 experts' elements and scales in the layout that `dispatch.moe` takes.

    `elements` is uint8 [experts, rows, K / 2], or [experts, rows, K / 32, 16] as in gpt-oss's checkpoints, and `scales`
    is [experts, rows, K / 32]. The rows and K must be multiples of 64.
    """
    _check_bytes(elements, scales)
    count, rows, groups = scales.shape
    k = groups * MX_BLOCK
    if elements.shape not in ((count, rows, k // 2), (count, rows, groups, MX_BLOCK // 2)):
        raise InputError(
            f"for scales {list(scales.shape)}, MXFP4 elements must be {[count, rows, k // 2]}"
            f" or {[count, rows, groups, MX_BLOCK // 2]}: got {list(elements.shape)}"
        )
    if not elements.numel() or rows % SWIZZLED_MULTIPLE or k % SWIZZLED_MULTIPLE:
        raise InputError(
            f"an expert's rows and K must be positive multiples of {SWIZZLED_MULTIPLE}, and are {rows} and {k};"
            " pad them with zeros"
        )
    values = elements.new_empty((count, *values_shape(rows, k)), dtype=torch.uint8)
    for packed, expert in zip(values, elements.view(torch.uint8), strict=True):  # one at a time, to bound the memory
        pairs = expert.reshape(1, rows // 16, 2, 4, 2, k // 64, 4, 2, 4).permute(_VALUE_AXES)
        packed.view(-1).copy_(_words(pairs.reshape(-1, 4)).view(torch.uint8))
    padded = functional.pad(scales.view(torch.uint8), (0, -groups % 4, 0, -rows % SCALE_ROWS))
    blocks = padded.reshape(count, -1, 2, 8, 2, 8, padded.shape[2] // 2, 2).permute(_SCALE_AXES)
    return values, blocks.reshape(count, *scales_shape(rows, k))


def unpack_experts(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Undo `pack_experts`. Return the elements [experts, rows, K / 2] and the scales [experts, rows, K / 32]."""
    count, rows, k = read_shape(values, scales)
    pairs = _pairs(values.view(torch.uint8).contiguous().view(torch.int32))
    elements = pairs.view(count, rows // 16, 4, k // 64, 2, 4, 4, 2, 2).permute(_inverse(_VALUE_AXES))
    return elements.reshape(count, rows, k // 2), _scales_in_rows(scales, rows, k)


def dequantize_packed(values: Tensor, scales: Tensor) -> Tensor:
    """Return packed experts as fp32 [experts, rows, K]. For speed, a table decodes each half of a word."""
    count, rows, k = read_shape(values, scales)
    halves = torch.arange(1 << 16, dtype=torch.int32, device=values.device)
    table = e2m1_values(_pairs(halves)).bfloat16().view(torch.int64).flatten()
    decoded = table.index_select(0, values.flatten().view(torch.int16).int() & 0xFFFF).view(torch.bfloat16)
    by_pair = decoded.view(count, rows // 16, 4, k // 64, 2, 4, 4, 2, 2, 2).movedim(7, 9)
    elements = by_pair.permute(*_inverse(_VALUE_AXES), 9).reshape(count, rows, -1, MX_BLOCK)
    return (elements * powers_of(_scales_in_rows(scales, rows, k))[..., None]).flatten(2)


def read_shape(values: Tensor, scales: Tensor) -> tuple[int, int, int]:
    """Return the experts, rows and K of packed experts. Raises InputError unless `pack_experts` gives such tensors."""
    _check_bytes(values, scales)
    if values.dim() == 3 and values.numel():
        count, rows, k = values.shape[0], 4 * values.shape[1], values.shape[2] // 2
        is_whole = not (rows % SWIZZLED_MULTIPLE or values.shape[2] % (2 * SWIZZLED_MULTIPLE))
        if is_whole and scales.shape == (count, *scales_shape(rows, k)):
            return count, rows, k
    raise InputError(
        f"MXFP4 experts {list(values.shape)} with scales {list(scales.shape)} are not from dispatch.mx.pack_experts"
    )


def is_padded(values: Tensor) -> bool:
    """Return whether packed elements are a view of a tensor whose experts have the padded `values_shape`."""
    lines, width = values_shape(4 * values.shape[1], values.shape[2] // 2, padded=True)
    return values.stride() == (lines * width, width, 1)


def _check_bytes(elements: Tensor, scales: Tensor) -> None:
    is_fp4 = elements.dtype in (torch.uint8, torch.float4_e2m1fn_x2)
    if not is_fp4 or scales.dtype not in SCALE_DTYPES or scales.dim() != 3:
        raise InputError("MXFP4 experts are packed uint8, with uint8 or E8M0 scales of three dimensions")


def _scales_in_rows(scales: Tensor, rows: int, k: int) -> Tensor:
    blocks = scales.view(torch.uint8).reshape(len(scales), -1, 8, scales.shape[2] // 64, 2, 8, 2, 2)
    padded = blocks.permute(_inverse(_SCALE_AXES)).flatten(1, 5).flatten(2)
    return padded[:, :rows, : k // MX_BLOCK].contiguous()


def _words(pairs: Tensor) -> Tensor:
    """Return an int32 word for each four bytes along the last dimension."""
    codes = (pairs & 15).int() | (pairs >> 4).int() << 16
    words = torch.zeros_like(codes[..., 0])
    for at, fields in enumerate(_FIELDS):
        for mask, shift in fields:
            words |= (codes[..., at] & mask * _BOTH_HALVES) << shift
    return words


def _pairs(words: Tensor) -> Tensor:
    """Undo `_words`."""
    pairs = []
    for fields in _FIELDS:
        codes = torch.zeros_like(words)
        for mask, shift in fields:
            codes |= words >> shift & mask * _BOTH_HALVES
        pairs.append((codes & 15 | codes >> 12).to(torch.uint8))
    return torch.stack(pairs, -1)


def _inverse(axes: tuple[int, ...]) -> list[int]:
    return [axes.index(at) for at in range(len(axes))]
