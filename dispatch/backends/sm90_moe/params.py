"""The `MoeParams` that every kernel is given. `kernel/moe_params.cuh` says what the scratch memory holds."""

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
    # What the config makes of it. `gated_counters` is their number in all, and `sum_counters` that for each token.
    ("int", "tile_m max_rows max_tiles gated_counters sum_counters sorters prefetch_slices"),
)


class MoeParams(ctypes.Structure):
    _fields_ = structs.host_fields(_GROUPS)


write_addresses = struct.Struct("10Q").pack_into
"""Takes a `MoeParams`, the offset 0, and the addresses in their order above."""


def declaration() -> str:
    return structs.declaration("MoeParamFields", _GROUPS, MoeParams)
