"""Reading TunableOp's untuned and result files. BLAS is column-major, so their m is our N and their n is our M."""

import re
from collections.abc import Iterator
from functools import lru_cache

from tuning_tables import InputError, Op
from tuning_tables.file_formats.text_files import Source, bad_line

from .entries import CUT_SHORT, Listed, checked, kind_of, unsure_end, with_layout, with_output

MARK = re.compile(r"""^\W*(Validator["']?\s*[,;\t|]|\w*Gemm\w*TunableOp_)""", re.I | re.M)
_NO_DATA = re.compile(r"""\W*Validator\b|\s*#|\W*$""", re.I)
_SIZE = r"_(\d{1,10}|\*)"
_ENTRY = re.compile(
    rf"""\W*(\w*Gemm\w*?)TunableOp_(\w+)_([NT]{{2}})["']?\s*[,;\t|]\s*["']?\3{_SIZE * 3}(_[\w*]*)?(?![^\s,;|"'])""",
    re.I,
)
_DTYPE = re.compile(r"float8_e\dm\d|float4|bfloat16|half|float")


def read(source: Source) -> Iterator[Listed]:
    previous = None
    for line in source.lines():
        found, unended = _ENTRY.match(line[1]), not line[1].endswith("\n")
        if unended and _is_cut(line[1], found, previous):
            yield Listed(CUT_SHORT)
        elif found:
            try:
                entry = _entry(*found.groups(""))
            except InputError as error:
                raise bad_line(line, str(error)) from None
            yield entry._replace(doubt=unsure_end(line, "K")) if unended and _ends_at_k(found) else entry
        elif not _NO_DATA.match(line[1]) and (previous or "tunableop_" in line[1].lower()):
            raise bad_line(line, "not a TunableOp entry")
        previous = found or previous


def _is_cut(text: str, found: re.Match[str] | None, previous: re.Match[str] | None) -> bool:
    """Return whether an unterminated last line lacks a field that we need, and that the line before it had."""
    if found is None:
        return previous is not None and not _NO_DATA.match(text)
    if found[1].lower().startswith("scaled") and found.end() == len(text) and not re.search(r"_rw_\d", text, re.I):
        return previous is not None and not (previous[1] == found[1] and "_rw_" not in previous[0].lower())
    return _ends_at_k(found) and previous is not None and not _ends_at_k(previous)


def _ends_at_k(found: re.Match[str]) -> bool:
    return not found.string[found.end(6) :].strip()


@lru_cache(4096)
def _entry(family: str, dtypes: str, layout: str, m: str, n: str, k: str, rest: str) -> Listed:
    kind = kind_of(dtypes)
    if "batched" in family.lower():
        kind = "batched"
    elif family.lower().startswith("scaled"):
        types = _DTYPE.findall(dtypes.lower())
        if types[:2] == ["float8_e4m3"] * 2:
            kind = with_output(Op.FP8_ROW if "_rw_1" in rest.lower() else Op.FP8_TENSOR, "".join(types[2:3]))
        else:
            kind = " with ".join(dict.fromkeys(types[:2])) or dtypes[:40]
    if "*" in (m, k):
        return Listed("a wildcard for N or K")
    return checked(Listed(with_layout(kind, layout), None if n == "*" else int(n), int(m), int(k)))
