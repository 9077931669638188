"""The argument structs of the LoRA kernels."""

import ctypes

from tuning_tables.families.lora import MAX_SLICES

from ....cuda.structs import declaration, host_fields
from ..params import Params, params_header

_GEMM_GROUPS = (
    ("const u16*", f"shrunk lora_b[{MAX_SLICES}]"),
    ("const void*", "ids"),
    # `slot_rows` are the rows from one slot of a slice's B to the next.
    ("int", f"wide_ids slots_of_adapters slices slice_starts[{MAX_SLICES + 1}] slot_rows[{MAX_SLICES}]"),
)
_SHRINK_GROUPS = (
    ("u16*", "shrunk"),
    ("const u16*", f"x lora_a[{MAX_SLICES}]"),
    ("const void*", "ids"),
    ("const float*", "lora_scales"),
    ("const int*", "lora_ranks"),
    ("i64", "stride_x"),
    # Each window has blocks for `groups` groups of tokens, and each group has `row_blocks` clusters of `splits`.
    ("int", "m k wide_ids slots slices groups row_blocks splits"),
)
_EXPAND_GROUPS = (
    ("u16*", "d"),
    ("const u16*", f"shrunk lora_b[{MAX_SLICES}]"),
    ("const void*", "ids"),
    ("i64", "stride_d"),
    ("int", f"m wide_ids slots slices groups all_groups slice_starts[{MAX_SLICES + 1}] slot_rows[{MAX_SLICES}]"),
)


class LoraGemmParams(Params):
    _fields_ = host_fields(_GEMM_GROUPS)


class ShrinkParams(ctypes.Structure):
    _fields_ = host_fields(_SHRINK_GROUPS)


class ExpandParams(ctypes.Structure):
    _fields_ = host_fields(_EXPAND_GROUPS)


GEMM_HEADER = params_header(_GEMM_GROUPS, LoraGemmParams)
SHRINK_HEADER = declaration("ShrinkParams", _SHRINK_GROUPS, ShrinkParams)
EXPAND_HEADER = declaration("ExpandParams", _EXPAND_GROUPS, ExpandParams)
