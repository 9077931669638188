"""`Listed`, the entry that every reader of shape lists yields, and the parsing of dtypes that the readers share."""

import re
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

from tuning_tables import InputError, Op
from tuning_tables.file_formats.engine_moe.names import FileName
from tuning_tables.file_formats.text_files import Line
from tuning_tables.keys import Dims
from tuning_tables.misses import Miss
from tuning_tables.ops import MAX_DIMENSION, dims_fault

from ..expert_files import ExpertCounts

FP8 = "fp8"
"""The kind of an entry that is e4m3, and does not say how it is scaled."""
CUT_SHORT = "the last line, which is cut short"

_HALF = (Op.BF16, Op.FP16)
_SPELLINGS = {
    Op.BF16: "bf16 bfloat16",
    Op.FP16: "fp16 float16 half f16",
    FP8: "fp8 f8 e4m3 float8 fp8_e4m3 fp8_w8a8 float8_e4m3 float8_e4m3fn float8_e4m3fnuz f8_fnuz",
    "fp32": "float float32 f32",
    "fp64": "double float64 f64",
    "int8": "i8",
}
_KINDS = {name: kind for kind, names in _SPELLINGS.items() for name in names.split()}
_NUMBER_FORMAT = re.compile(r"(?:(?:mx|nv)?fp|b?float|u?int|[tbn]f|[fiuwe])\d")
_FAMILY = re.compile(r"(?:moe|grouped|gated|lora)_(.*)")


class NotAListError(InputError):
    """A file is in no format that we know, or it lists nothing."""


class ExpertFile(NamedTuple):
    """An engine's config file for a layer of experts, with what the list says of its model."""

    name: FileName
    model: str | None = None
    counts: ExpertCounts = ExpertCounts()


class Listed(NamedTuple):
    """One GEMM of a shape list."""

    kind: str | None
    """An op, FP8, None where no dtype is named, or else why it cannot be tuned."""
    m: int | None = None
    n: int = 0
    k: int = 0
    calls: int = 1
    doubt: str = ""
    """Why the entry may be wrong, as a note for the user."""
    dims: Dims = ()
    """Further dimensions. Each is kept only for an op whose key has it."""
    file: ExpertFile | None = None
    """An engine's MoE config file, in place of sizes that only a model can give."""


def kind_of(dtype: object) -> str | None:
    """Return the `Listed.kind` for any spelling of a dtype or an op."""
    name = "" if dtype is None else str(dtype).strip().lower()
    name = re.sub(r"^(torch\.|dtypes\.|c10::)|_r$", "", name)
    if name.replace("-", "_") in list(Op):
        return Op(name.replace("-", "_"))
    return _KINDS.get(name, name[:40]) or None


def is_dtype(kind: str | None) -> bool:
    """Return whether a kind is an op or a number format, even one that we cannot tune."""
    return isinstance(kind, Op) or bool(_NUMBER_FORMAT.match(kind or ""))


@lru_cache(1024)
def refuse_mistyped_op(kind: str | None) -> None:
    """Raise if the cell of an `op` column resembles an op and is none. A layer's name may stand there."""
    if kind is None or is_tunable(kind):
        return
    name, ops = kind.replace("-", "_").replace(" ", "_"), [op.value for op in Op]
    nearest = get_close_matches(name, ops, 1, cutoff=0.8) if "_" in name or not is_dtype(name) else []
    nearest = [op for op in ops if sorted(op) == sorted(name)] or nearest
    if nearest or ((family := _FAMILY.fullmatch(name)) and is_dtype(family[1])):
        advice = f"the nearest is {nearest[0]}" if nearest else f"choose from {', '.join(ops)}"
        raise InputError(f"unknown op {kind}; {advice}")


def is_tunable(kind: str | None) -> bool:
    return kind is None or kind == FP8 or isinstance(kind, Op)


def with_output(kind: str | None, dtype: object) -> str | None:
    """Return `kind`, or why this output dtype cannot be tuned. Our outputs have 16 bits, and match a 16-bit input."""
    out = kind_of(dtype)
    allowed = (kind,) if kind in _HALF else _HALF
    return kind if out is None or out in allowed or not is_tunable(kind) else f"{out} output"


def with_layout(kind: str | None, layout: str) -> str | None:
    """Return `kind`, or why this BLAS layout, such as "NN", cannot be tuned."""
    if layout.upper() == "TN" or not is_tunable(kind):
        return kind
    return f"layout {layout.upper()[:10]}, where the weight is not stored [N, K]"


def unsure_end(line: Line, size: str) -> str:
    return f"line {line[0]} has no line ending; if the file was cut short there, its {size} is wrong"


def missed(miss: Miss, refusal: str | None = None) -> Listed:
    """Return the entry for a miss. `refusal` says why this sweep cannot tune it."""
    refusal = refusal or (None if miss.tunable else miss.reason[:100] or "no row could cover it")
    kind = refusal or dims_fault(Op(miss.op), miss.weight.dims) or Op(miss.op)
    return Listed(kind, miss.m, miss.n, miss.k, miss.count, dims=miss.weight.dims)


def checked(entry: Listed) -> Listed:
    """Return the entry, marked as untunable if it is empty. Raise InputError if a size is out of range."""
    sizes = (1 if entry.m is None else entry.m, entry.n, entry.k)
    if not all(0 <= size <= MAX_DIMENSION for size in sizes) or entry.calls < 0:
        raise InputError(f"M, N and K must be 0 to {MAX_DIMENSION}, and a count must not be negative")
    if not entry.calls:
        return entry._replace(kind="a count of 0", calls=1)
    return entry if all(sizes) else entry._replace(kind="empty")
