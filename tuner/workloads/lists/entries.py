"""What every grammar yields."""

import re
from typing import NamedTuple

from tuning_tables import InputError, Op
from tuning_tables.ops import MAX_DIMENSION

FP8 = "fp8"
"""An entry that is e4m3, and does not say how it is scaled."""

_HALF = {"bf16": Op.BF16, "bfloat16": Op.BF16, "fp16": Op.FP16, "float16": Op.FP16, "half": Op.FP16, "f16": Op.FP16}
_E4M3 = ("fp8", "f8", "e4m3", "float8", "fp8_e4m3", "fp8_w8a8", "float8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz")
_OTHER_NAMES = {"float": "fp32", "float32": "fp32", "double": "fp64", "float64": "fp64", "i8": "int8"}
_NUMBER_FORMAT = re.compile(r"(?:(?:mx|nv)?fp|b?float|u?int|[tbn]f|[fiuwe])\d")


class Listed(NamedTuple):
    kind: str | None
    """An op, FP8, None where no dtype is named, or else why it cannot be tuned."""
    m: int | None
    n: int
    k: int
    calls: int = 1


def kind_of(dtype: object) -> str | None:
    """For any spelling of a dtype or an op."""
    name = "" if dtype is None else str(dtype).strip().lower().removeprefix("torch.").removeprefix("dtypes.")
    if name.replace("-", "_") in list(Op):
        return Op(name.replace("-", "_"))
    return _HALF.get(name) or (FP8 if name in _E4M3 else _OTHER_NAMES.get(name, name[:40]) or None)


def is_dtype(kind: str | None) -> bool:
    """Whether `kind_of` was given an op or a number format, be it one that we cannot tune."""
    return isinstance(kind, Op) or bool(_NUMBER_FORMAT.match(kind or ""))


def checked(entry: Listed) -> Listed:
    sizes = (1 if entry.m is None else entry.m, entry.n, entry.k)
    if not all(0 <= size <= MAX_DIMENSION for size in sizes) or entry.calls < 0:
        raise InputError(f"M, N and K must be 0 to {MAX_DIMENSION}, and a count must not be negative")
    if not entry.calls:
        return entry._replace(kind="a count of 0", calls=1)
    return entry if all(sizes) else entry._replace(kind="empty")
