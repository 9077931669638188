"""The kernel's `Params`. One list of its fields gives both the C++ and the structure that a launch fills."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any


class Divisor(ctypes.Structure):
    """Division by a multiplication and a shift, as `kernel/params.cuh` does it."""

    _fields_ = tuple((name, ctypes.c_uint32) for name in ("value", "multiplier", "shift"))

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        return cls(value, (((1 << shift) - value) << 32) // value + 1, shift)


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
    # The ring, and the places of all else in shared memory.
    ("int", "stages slice_stride q_offset expected_bytes"),
    ("int", "staging_offset factors_offset block_scales_offset barriers_offset"),
    ("int", "skipped_stages skipped_parity"),
    # The cluster. The three tables give four bits for each rank.
    ("int", "cluster_n cluster_m splits"),
    ("u32", "coord_n_table coord_m_table split_table column_mask"),
    ("int", "share_a share_w k_tiles_each k_tiles_over"),
    # The dense scheduler's walk, in tiles of whole clusters.
    ("int", "slots clusters along_m fast_tiles slow_tiles strip_height last_group snake"),
    ("Divisor", "strip_slots group_slots group_width last_width"),
)
Groups = Sequence[tuple[str, str]]
"""Fields, as a C++ type and the names that have it. An array is written as in C++."""
_TYPES: dict[str, Any] = {
    "int": ctypes.c_int32,
    "float": ctypes.c_float,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "Divisor": Divisor,
}


def host_fields(groups: Groups) -> tuple[tuple[str, Any], ...]:
    """The `_fields_` of a structure."""
    types = ((ctypes.c_uint64 if kind.endswith("*") else _TYPES[kind], names) for kind, names in groups)
    fields = ((*name.rstrip("]").partition("["), kind) for kind, names in types for name in names.split())
    return tuple((name, kind * int(length) if length else kind) for name, _, length, kind in fields)


class Params(ctypes.Structure):
    _fields_ = host_fields(_GROUPS)


# Only a kernel whose epilogue quantises declares these, so the arguments of all others keep their size.
_QUANTIZING_GROUPS = (("float*", "scale_d"), ("i64", "scale_d_step"), ("int", "power_of_two"))


class QuantizingParams(Params):
    _fields_ = host_fields(_QUANTIZING_GROUPS)


def quantizing_declaration() -> str:
    return extended_declaration(_QUANTIZING_GROUPS, QuantizingParams)


def extended_declaration(groups: Groups, host: type[Params]) -> str:
    return declaration(groups=(*_GROUPS, *groups), host=host)


write_addresses = struct.Struct("5Q").pack_into
"""Takes a `Params`, the offset 0, and d, scale_a, scale_w, bias and w. It is quicker than setting each."""


def declaration(name: str = "ParamFields", groups: Groups = _GROUPS, host: type[ctypes.Structure] = Params) -> str:
    """The header that declares the fields to the kernel."""
    fields = "".join(f"  {kind} {field};\n" for kind, names in groups for field in names.split())
    return f"struct {name} {{\n{fields}}};\nstatic_assert(sizeof({name}) == {ctypes.sizeof(host)});\n"
