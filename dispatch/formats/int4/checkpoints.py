"""Reading one layer's tensors from an AWQ, GPTQ or compressed-tensors checkpoint. The arguments have their names."""

import torch
from torch import Tensor

from tuning_tables import InputError

from .packing import LARGEST_CODE, MIDDLE_CODE, Int4Weight, pack

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in an AWQ word each of its eight columns lies, counted in codes from the low end."""
_GPTQ_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
"""How much less than its value each `checkpoint_format` stores a zero point."""


def from_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, *, dtype: torch.dtype | None = None) -> Int4Weight:
    """Repack a layer in AWQ's GEMM layout: `qweight` [K, N / 8], `qzeros` [groups, N / 8] and `scales` [groups, N]."""
    codes, zero_points = (
        _codes(name, words, 1).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
        for name, words in (("qweight", qweight), ("qzeros", qzeros))
    )
    _check_scales("AWQ's GEMM layout", scales, 1, codes.shape[1])
    return pack(codes.t(), scales.t(), zero_points.t(), dtype=dtype)


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor | None,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    checkpoint_format: str = "gptq",
    dtype: torch.dtype | None = None,
) -> Int4Weight:
    """Repack a GPTQ layer: `qweight` [K / 8, N], `qzeros` [groups, N / 8] and `scales` [groups, N].

    Give `g_idx` if the checkpoint has it, so that act-order is refused. A symmetric layer keeps no zero points, and its
    `qzeros` may be None. `checkpoint_format` is that of its quantisation config.
    """
    if checkpoint_format not in _GPTQ_ZERO_OFFSETS:
        raise InputError(f"checkpoint_format must be {' or '.join(_GPTQ_ZERO_OFFSETS)}, not {checkpoint_format!r}")
    codes, zero_points = _codes("qweight", qweight, 0).t(), None
    _check_scales("GPTQ's layout", scales, 1, len(codes))
    if qzeros is not None:
        zero_points = _codes("qzeros", qzeros, 1).t() + _GPTQ_ZERO_OFFSETS[checkpoint_format]
        if (zero_points > LARGEST_CODE).any():
            raise InputError("a zero point of 0 has wrapped around in qzeros, or the checkpoint_format is gptq_v2")
        if zero_points.shape == scales.t().shape and (zero_points == MIDDLE_CODE).all():
            zero_points = None
    return pack(codes, scales.t(), zero_points, group_size=_group_size(g_idx, codes.shape[1]), dtype=dtype)


def from_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    weight_shape: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Int4Weight:
    """Repack a `pack-quantized` layer: `weight_packed` [N, K / 8] and `weight_scale` [N, groups].

    `weight_zero_point` is [N / 8, groups]. Give `weight_g_idx` and `weight_shape` if the checkpoint has them, so that
    act-order and other widths than 4 bits are refused.
    """
    codes = _codes("weight_packed", weight_packed, 1)
    if weight_shape is not None and weight_shape.tolist() != list(codes.shape):
        raise InputError(f"weight_shape is {weight_shape.tolist()}, but 4 bits would make it {list(codes.shape)}")
    _check_scales("compressed-tensors' layout", weight_scale, 0, len(codes))
    zero_points = None if weight_zero_point is None else _codes("weight_zero_point", weight_zero_point, 0)
    return pack(codes, weight_scale, zero_points, group_size=_group_size(weight_g_idx, codes.shape[1]), dtype=dtype)


def _codes(name: str, words: Tensor, dim: int) -> Tensor:
    """Return the eight codes of each word, lowest first, one after another along `dim`."""
    if not isinstance(words, Tensor) or words.dtype != torch.int32 or words.dim() != 2:
        raise InputError(f"{name} must be a matrix of int32, with eight 4-bit values in each")
    codes = [(words >> shift & LARGEST_CODE).to(torch.uint8) for shift in range(0, 32, 4)]
    return torch.stack(codes, dim + 1).flatten(dim, dim + 1)


def _check_scales(layout: str, scales: Tensor, dim: int, n: int) -> None:
    if not isinstance(scales, Tensor) or scales.dim() != 2 or scales.shape[dim] != n:
        wanted = f"[groups, {n}]" if dim else f"[{n}, groups]"
        raise InputError(f"for 4 bits in {layout}, this weight's scales must be a matrix {wanted}")


def _group_size(g_idx: Tensor | None, k: int) -> int | None:
    """Return the group size that `g_idx` gives, or None without one. Raises InputError for act-order."""
    if g_idx is None or not g_idx.numel():
        return None
    if g_idx.shape != (k,):
        raise InputError(f"with 4-bit weights, g_idx must have {k} elements, not the shape {list(g_idx.shape)}")
    size = int((g_idx == 0).sum())
    if not size or (g_idx != torch.arange(k, device=g_idx.device) // size).any():
        raise InputError("act-order (desc_act) is not supported: g_idx must put neighbouring inputs in one group")
    return size
