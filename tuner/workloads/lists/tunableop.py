"""PyTorch TunableOp's untuned and result files. BLAS is column-major, so their m is our N and their n is our M."""

import re
from collections.abc import Iterator
from functools import lru_cache

from tuning_tables import InputError, Op
from tuning_tables.formats.text import Source, bad_line

from .entries import Listed, checked, kind_of

MARK = re.compile(r"""^\W*(Validator["']?\s*[,;\t|]|\w*Gemm\w*TunableOp_)""", re.I | re.M)
_NO_DATA = re.compile(r"""\W*Validator\b|\s*#|\W*$""", re.I)
_ENTRY = re.compile(
    r"""\W*(\w*Gemm\w*?)TunableOp_(\w+)_([NT]{2})["']?\s*[,;\t|]\s*["']?\3_(\d{1,10})_(\d{1,10})_(\d{1,10})(_\w*)?(?![^\s,;|"'])""",
    re.I,
)


def read(source: Source) -> Iterator[Listed]:
    started = False
    for line in source.lines():
        if found := _ENTRY.match(line[1]):
            try:
                yield _entry(*found.groups(""))
            except InputError as error:
                raise bad_line(line, str(error)) from None
        elif not _NO_DATA.match(line[1]) and (started or "tunableop_" in line[1].lower()):
            raise bad_line(line, "not a TunableOp entry")
        started = started or bool(found)


@lru_cache(4096)
def _entry(family: str, dtypes: str, layout: str, m: str, n: str, k: str, rest: str) -> Listed:
    kind = kind_of(dtypes)
    if "batched" in family.lower():
        kind = "batched"
    elif family.lower().startswith("scaled"):
        operands = re.findall(r"float8_e\dm\d|float4", dtypes.lower())[:2]
        scaled = Op.FP8_ROW if "_rw_1" in rest.lower() else Op.FP8_TENSOR
        kind = scaled if operands == ["float8_e4m3"] * 2 else " with ".join(dict.fromkeys(operands)) or dtypes[:40]
    if isinstance(kind, Op) and layout.upper() != "TN":
        kind = f"layout {layout.upper()}, where the weight is not stored [N, K]"
    return checked(Listed(kind, int(n), int(m), int(k)))
