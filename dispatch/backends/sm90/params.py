"""The Hopper GEMM's `Params`. One list of fields gives both the C++ struct and the ctypes one that a launch fills."""

import ctypes
import struct
from collections.abc import Callable

from ...cuda.structs import FieldGroups, declaration, host_fields

# A new field goes at the end, where it leaves the code of existing kernels as it is.
_GROUPS = (
    # The addresses, which each call writes.
    ("void*", "d"),
    ("const float*", "scale_a scale_w"),
    ("const u16*", "bias"),
    ("const char*", "w"),
    # The problem.
    ("i64", "stride_w_bytes stride_d"),
    ("u64", "policy_w policy_a"),
    ("int", "prefetch_rows_each prefetch_rows prefetch_bytes"),
    ("int", "m n k_bytes tile_m tile_n last_m last_n"),
    ("int", "scale_a_step scale_w_step scale_a_k_step scale_w_k_step"),
    # The pipeline stages, and the offsets of everything else in shared memory.
    ("int", "stages slice_stride q_offset expected_bytes"),
    ("int", "staging_offset factors_offset block_scales_offset barriers_offset"),
    ("int", "skipped_stages skipped_parity"),
    # The cluster. The three tables give four bits for each rank.
    ("int", "cluster_n cluster_m splits"),
    ("u32", "coord_n_table coord_m_table split_table column_mask"),
    ("int", "share_a share_w k_tiles_each k_tiles_over"),
    # The dense scheduler's tile order, in tiles of whole clusters.
    ("int", "slots clusters along_m fast_tiles slow_tiles strip_height last_group snake"),
    ("Divisor", "strip_slots group_slots group_width last_width"),
)


class Params(ctypes.Structure):
    _fields_ = host_fields(_GROUPS)


# Only a kernel whose epilogue quantises declares these, so the arguments of all others keep their size.
_QUANTIZING_GROUPS = (("float*", "scale_d"), ("i64", "scale_d_step"), ("int", "power_of_two"))


class QuantizingParams(Params):
    _fields_ = host_fields(_QUANTIZING_GROUPS)


# Only a kernel for a repacked weight declares these. `repacked_plan.py` explains them.
_REPACKED_GROUPS = (
    ("const u16*", "offset_w"),
    ("Divisor", "group_repeats"),
    ("int", "box_groups box_token_parts token_part_step"),
)


class RepackedParams(Params):
    _fields_ = host_fields(_REPACKED_GROUPS)


_MARLIN_GROUPS = (("int", "whole_channels zero_point_step permuted_bias humming_zero_points"),)


class MarlinParams(Params):
    _fields_ = host_fields((*_REPACKED_GROUPS, *_MARLIN_GROUPS))


ParamsType = Callable[..., Params]
"""The constructor of a GEMM's `Params`, or of a subclass to which a family has added fields."""


def params_header(extra: FieldGroups = (), host: type[Params] = Params) -> str:
    """Return the C++ declaration of `Params`, with any extra fields at its end."""
    return declaration("ParamFields", (*_GROUPS, *extra), host)


QUANTIZING_HEADER = params_header(_QUANTIZING_GROUPS, QuantizingParams)
REPACKED_HEADER = params_header(_REPACKED_GROUPS, RepackedParams)
MARLIN_HEADER = params_header((*_REPACKED_GROUPS, *_MARLIN_GROUPS), MarlinParams)

write_addresses = struct.Struct("5Q").pack_into
"""Writes d, scale_a, scale_w, bias and w into a `Params`, given it and the offset 0. It is quicker than five sets."""
