"""Records with named columns, from delimited text or Parquet."""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import InputError
from .text_files import MAX_LINE, Line, bad_line

Record = tuple[str, dict[str, Any]]
"""A record's place, such as "line 7", and its values by column."""

MAX_TITLE_LINES = 50
_SEPARATORS = ",\t;| "
_NO_DATA = re.compile(r"""\s*#(?!DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|##+\s*[,;\t|])|[\s,;|:="'+-]*$""")
"""Matches a comment, or a line with only separators. A spreadsheet's error in the first cell is not a comment."""
_WHOLE = re.compile(r"(-?[0-9]{1,19})(?:[.,]0{1,2}|[.,]0{4,})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[,_' \u00a0\u202f\u2019][0-9]{3}){1,5}(?:\.0+)?")
_SCIENTIFIC = re.compile(r"([1-9])(?:[.,]([0-9]{1,19}))?[eE]\+?([0-9]{1,2})")
_BATCH_ROWS = 8192


class NoHeaderError(InputError):
    """None of a file's first lines names the required columns."""


@lru_cache(maxsize=1024)
def column_name(title: str) -> str:
    """Return the name that a column goes by: "Batch size (B)" is `batch_size`."""
    return "_".join(re.findall(r"[^\W_]+", title.partition("(")[0].lower()))


def whole_number(value: object, what: str) -> int:
    """Return the integer in a cell, which a spreadsheet may have saved as 4096.0, "4,096" or 4.096E+03."""
    if type(value) is int:
        return value
    text = str(value).strip()
    if found := _WHOLE.fullmatch(text):
        return int(found[1])
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text.partition(".")[0]))
    if found := _SCIENTIFIC.fullmatch(text):
        digits, length = found[1] + (found[2] or ""), int(found[3]) + 1
        if len(digits) < length:
            raise InputError(f"{what} is {text}, which a spreadsheet may have rounded; save it in plain digits")
        if not digits[length:].strip("0"):
            return int(digits[:length])
    raise InputError(f"{what} must be a whole number in plain digits, not {'' if value is None else text[:40]!r}")


def truth(value: object, what: str) -> bool:
    """Return the boolean in a cell. An empty cell is false."""
    text = "" if value is None else str(value).strip().lower()
    if text not in ("true", "yes", "1", "false", "no", "0", ""):
        raise InputError(f"{what} must be true or false, not {text[:40]!r}")
    return text in ("true", "yes", "1")


def json_object(text: str, fault: str) -> dict[str, Any]:
    """Return the JSON object in a cell or a comment, or raise with `fault` if the text is anything else."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise InputError(fault)
    return parsed


def delimited_records(lines: Iterator[Line], required: Collection[str], expected: str) -> Iterator[Record]:
    """Yield the records below the first line that names the `required` columns, or raise with `expected`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    separator, columns = _header(lines, required, expected)
    rows = (line for line in lines if not _NO_DATA.match(line[1]))
    for line in rows:
        text = line[1]
        while '"' in text and _is_open(text, separator):
            if (more := next(lines, None)) is None or len(text) > MAX_LINE // 16:
                raise bad_line(line, "a quotation mark is never closed")
            text += more[1]
        cells = _cells(text, separator)
        if any(cells[len(columns) :]):
            raise bad_line(line, f"more cells than the header's {len(columns)}")
        record = dict(zip(columns, cells, strict=False))
        if not all(column_name(record.get(name, "")) == name for name in required):  # the header again
            yield f"line {line[0]}", record


def parquet_records(path: Path, most_rows: int, wanted: Collection[str]) -> Iterator[Record]:
    """Yield the records of a Parquet file, with those of the `wanted` columns that it has."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if file.metadata.num_rows > most_rows:
                raise InputError(f"more rows than the limit of {most_rows}")
            titles = [title for title in file.schema_arrow.names if column_name(title) in wanted]
            _check_distinct(map(column_name, titles))
            rows = (row for batch in file.iter_batches(_BATCH_ROWS, columns=titles) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", {column_name(title): value for title, value in row.items()}
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"damaged Parquet: {error}") from None


def _header(lines: Iterator[Line], required: Collection[str], expected: str) -> tuple[str, list[str]]:
    seen: list[Line] = []
    for line in islice(lines, MAX_TITLE_LINES):
        seen.append(line)
        for separator in _SEPARATORS:
            columns = [column_name(title) for title in _cells(line[1].lstrip("# "), separator)]
            # A sentence, such as "GEMM sizes as M, N, K for our model", is a title: data follows a header.
            prose = separator == " " and (re.search(r"[,;:|]", line[1]) or {"and", "of", "for", "by"} & {*columns})
            if not prose and set(required) <= set(columns):
                _check_distinct(columns)
                return separator, columns
    raise NoHeaderError(str(bad_line(seen[0], expected)) if seen else expected)


def _check_distinct(columns: Iterable[str]) -> None:
    for name, count in Counter(filter(None, columns)).items():
        if count > 1:
            raise InputError(f"two columns are named {name[:40]!r}")


def _is_open(text: str, separator: str) -> bool:
    """Return whether a quoted cell continues on the next line."""
    return text.count('"') % 2 == 1 and next(_reader(text, separator))[-1].endswith("\n")


def _cells(text: str, separator: str) -> list[str]:
    if '"' not in text:
        return text.split() if separator == " " else [cell.strip() for cell in text.split(separator)]
    return [cell.strip() for cell in next(_reader(text.strip() if separator == " " else text, separator))]


def _reader(text: str, separator: str) -> Iterator[list[str]]:
    try:
        yield next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"not valid CSV ({error}): {text.strip()[:120]!r}") from None
