"""`MoeParams`, the argument that every MoE kernel takes. `kernel/moe_params.cuh` describes the scratch memory."""

import ctypes
import struct

from ...cuda import structs

_GROUPS = (
    # The addresses, which each call writes.
    ("const u16*", "x"),
    ("u16*", "d"),
    ("const void*", "topk_ids"),
    ("const float*", "topk_weights"),
    ("const int*", "expert_map"),
    ("const float*", "scale_w13 scale_w2 fixed_scale_x fixed_scale_h"),
    ("char*", "scratch"),
    # Where each part of the scratch memory starts.
    ("i64", "runs_at row_tokens_at pair_rows_at gated_counts_at sum_counts_at"),
    ("i64", "x8_at x_scales_at h_at h8_at h_scales_at y_at"),
    # The problem.
    ("i64", "stride_x stride_d"),
    ("int", "m n k experts global_experts top_k by_channel id_words"),
    # Sizes that follow from the config. `gated_counters` is a total, and `sum_counters` is for each token.
    ("int", "tile_m max_rows max_tiles gated_counters sum_counters sorters prefetch_slices"),
)


class MoeParams(ctypes.Structure):
    """The host's copy of the kernels' argument, with the fields of `_GROUPS`."""

    _fields_ = structs.host_fields(_GROUPS)


write_addresses = struct.Struct("10Q").pack_into
"""Writes a call's addresses. It takes a `MoeParams`, the offset 0, and the addresses in the order of `_GROUPS`."""


def declaration() -> str:
    """Return the C++ declaration of the fields of `MoeParams`."""
    return structs.declaration("MoeParamFields", _GROUPS, MoeParams)
