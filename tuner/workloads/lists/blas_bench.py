"""Reading the output of hipblaslt-bench and rocblas-bench. BLAS is column-major, so their m and n are our N and M."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tuning_tables.file_formats.records import whole_number
from tuning_tables.file_formats.text_files import Source

from .entries import Listed, checked, kind_of, with_layout, with_output
from .tabular import read_rows

MARK = re.compile(r"^(?=.{0,999}\btrans[_ -]?a\b)(?=.{0,999}\b(?:lda|a[_ -]type)\b)(?=.{0,999}\bk\b)", re.I | re.M)
"""Matches their header. Other tables name transposition too, so it also needs a leading dimension or a type."""
_SOLUTION_NUMBER = re.compile(r"^\s*\[\d+\]:")
_ROW = re.compile(r"(?:[^,;\t|]*[,;\t|]){5}")


def read(source: Source) -> Iterator[Listed]:
    """Yield the file's GEMMs. These programs print other lines around their rows, and a header before each row."""
    rows = (line for line in source.lines() if _ROW.match(line[1]) or not line[1].endswith("\n"))
    return read_rows(((number, _SOLUTION_NUMBER.sub("", text)) for number, text in rows), _entry)


def _entry(record: Mapping[str, Any]) -> Listed:
    m, n, k = (whole_number(record.get(name), name) for name in ("n", "m", "k"))
    out = record.get("d_type") or record.get("c_type")
    a, b = (kind_of(record.get(name) or record.get("a_type") or out) for name in ("a_type", "b_type"))
    layout = "".join(record.get(f"trans{side}") or record.get(f"trans_{side}") or "N" for side in "ab")
    kind = with_layout(with_output(a, out), layout) if a == b else f"{a} with {b}"
    batch, grouped = (whole_number(record.get(name) or 0, name) for name in ("batch_count", "grouped_gemm"))
    if batch > 1 or grouped:
        kind = "batched"
    return checked(Listed(kind, m, n, k))
