"""Kernel argument structs. One list of fields gives both the C++ declaration and the ctypes structure."""

import ctypes
from collections.abc import Sequence
from typing import Any

FieldGroups = Sequence[tuple[str, str]]
"""Pairs of a C++ type and the names of the fields that have it. An array is written as in C++."""


class Divisor(ctypes.Structure):
    """Division by a multiplication and a shift, as its namesake in `ptx.cuh` does it on the GPU."""

    _fields_ = tuple((name, ctypes.c_uint32) for name in ("value", "multiplier", "shift"))

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        return cls(value, (((1 << shift) - value) << 32) // value + 1, shift)


_TYPES: dict[str, Any] = {
    "int": ctypes.c_int32,
    "float": ctypes.c_float,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "Divisor": Divisor,
}


def host_fields(groups: FieldGroups) -> tuple[tuple[str, Any], ...]:
    """Return the `_fields_` of the ctypes structure with these fields."""
    types = ((ctypes.c_uint64 if kind.endswith("*") else _TYPES[kind], names) for kind, names in groups)
    fields = ((*name.rstrip("]").partition("["), kind) for kind, names in types for name in names.split())
    return tuple((name, kind * int(length) if length else kind) for name, _, length, kind in fields)


def declaration(name: str, groups: FieldGroups, host: type[ctypes.Structure]) -> str:
    """Return the C++ header that declares the struct `name`, and asserts that it is as large as `host`."""
    fields = "".join(f"  {kind} {field};\n" for kind, names in groups for field in names.split())
    return f"struct {name} {{\n{fields}}};\nstatic_assert(sizeof({name}) == {ctypes.sizeof(host)});\n"
