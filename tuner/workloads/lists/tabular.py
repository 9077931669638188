"""Reading tables with the columns M, N and K: CSV, TSV, JSON and Parquet, AITER's lists among them."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tuning_tables import InputError, Op
from tuning_tables.file_formats.records import (
    Record,
    column_name,
    delimited_records,
    parquet_records,
    truth,
    whole_number,
)
from tuning_tables.file_formats.text_files import Line, Source, bad_line, faults_at, parse_json
from tuning_tables.keys import DIMENSIONS, Dims, canonical_dims

from .entries import (
    CUT_SHORT,
    FP8,
    Listed,
    NotAListError,
    checked,
    is_dtype,
    is_tunable,
    kind_of,
    refuse_mistyped_op,
    unsure_end,
    with_output,
)

MAX_JSON_BYTES = 32 << 20
_MAX_PARQUET_ROWS = 100_000_000
_DTYPES = ("q_dtype_w", "dtype", "data_type", "in_dtype", "precision")
_OUTPUTS = ("outdtype", "out_dtype", "output_dtype", "out_type", "output_type")
_BATCHES = ("b", "batch", "batch_count")
"""The columns that count a batched GEMM's matrices. `batch_size` counts requests, which are already part of M."""
_COUNTS = ("count", "calls")
_COLUMNS = ("m", "n", "k", "op", "scaleab", "curable", *_DTYPES, *_OUTPUTS, *_BATCHES, *_COUNTS, *DIMENSIONS)
UNKNOWN = "not a shape list: expected the columns M, N and K, or another format in `tuner shapes --help`"


def read_delimited(lines: Iterator[Line]) -> Iterator[Listed]:
    return read_rows(lines, lambda record: _entry(record, needs_m=True))


def read_rows(lines: Iterator[Line], entry_of: Callable[[Mapping[str, Any]], Listed]) -> Iterator[Listed]:
    """Yield the entries of delimited text. An unterminated last line is cut short if it has the fewest cells."""
    last: Line = (0, "")

    def watched() -> Iterator[Line]:
        nonlocal last
        for last in lines:  # noqa: UP028
            yield last

    widths, aligned = set[int](), True
    for place, record in delimited_records(watched(), ("m", "n", "k"), UNKNOWN):
        unended, final = not last[1].endswith("\n"), next(reversed(record), "")
        width = max((at for at, cell in enumerate(record.values()) if cell), default=0)
        reach = len(record) - 1 if len(record) > width + 2 else width  # only a lone separator at its end may be a cut
        if unended and widths and reach < min(widths):
            yield Listed(CUT_SHORT)
            continue
        with faults_at(place):
            entry = entry_of(record)
        odd = bool(entry.n % 8 or entry.k % 8)
        doubted = unended and widths and aligned and odd and final in ("n", "k")
        yield entry._replace(doubt=unsure_end(last, final.upper())) if doubted else entry
        widths.add(width)
        aligned &= not odd


def read_parquet(source: Source) -> Iterator[Listed]:
    return _entries(parquet_records(source.path, _MAX_PARQUET_ROWS, _COLUMNS))


def read_json(source: Source) -> Iterator[Listed]:
    parsed = parse_json(source.whole(MAX_JSON_BYTES))
    shared: dict[str, Any] = {}
    if isinstance(parsed, dict):
        fields = _record("the object", parsed)[1]
        shared = {name: value for name, value in fields.items() if not isinstance(value, list | dict)}
        parsed = _by_rows(fields) or fields.get("shapes", fields.get("problems", [parsed]))
    if not isinstance(parsed, list):
        raise NotAListError(UNKNOWN)
    records = (_record(f"entry {at}", each) for at, each in enumerate(parsed, 1))
    return _entries((place, shared | record) for place, record in records)


def _by_rows(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the records of a JSON object of columns, which are lists or, from pandas, objects by row label."""
    columns = {
        name: cells if isinstance(cells, dict) else dict(enumerate(cells))
        for name, cells in fields.items()
        if name in _COLUMNS and isinstance(cells, list | dict)
    }
    if not {"n", "k"} <= fields.keys() or not columns.keys() & {"m", "n", "k"}:
        return []
    labels = next(iter(columns.values())).keys()
    if any(cells.keys() != labels for cells in columns.values()):
        raise InputError(f"the columns {', '.join(columns)} are not of one length")
    return [{name: cells[label] for name, cells in columns.items()} for label in labels]


def read_json_lines(source: Source) -> Iterator[Listed]:
    for at, line in enumerate(source.lines()):
        try:
            parsed = json.loads(line[1])
        except (ValueError, RecursionError):
            if not at or line[1].endswith(("\n", "}")):
                raise bad_line(line, "not valid JSON") from None
            yield Listed(CUT_SHORT)
        else:
            yield from _entries([_record(f"line {line[0]}", parsed)])


def _record(place: str, parsed: object) -> Record:
    if not isinstance(parsed, dict):
        raise InputError(f"{place}: expected an object with M, N and K by name")
    return place, {column_name(name): value for name, value in parsed.items()}


def _entries(records: Iterable[Record]) -> Iterator[Listed]:
    for place, record in records:
        with faults_at(place):
            entry = _entry(record)
        yield entry


def _entry(record: Mapping[str, Any], needs_m: bool = False) -> Listed:
    if not {"n", "k"} <= record.keys():
        raise InputError("N or K is missing") if needs_m or {"m", "n", "k"} & record.keys() else NotAListError(UNKNOWN)
    m = whole_number(record.get("m"), "M") if needs_m or record.get("m") is not None else None
    n, k = (whole_number(record[name], name.upper()) for name in ("n", "k"))
    calls = whole_number(count, "the count") if (count := _first(record, _COUNTS)) is not None else 1
    kind = with_output(_kind(record), _first(record, _OUTPUTS))
    return checked(Listed(kind, m, n, k, calls, dims=_dims(record, kind) if is_tunable(kind) else ()))


def _dims(record: Mapping[str, Any], kind: str | None) -> Dims:
    """Return a record's dimensions: those that its op takes, or all of them if --op is to give the op."""
    fields: dict[str, int | str] = {}
    for name in kind.dimensions if isinstance(kind, Op) else DIMENSIONS:
        if (cell := _first(record, (name, name.replace("_", "")))) is None:
            continue
        if name == "chained":
            fields |= {name: 1} if truth(str(cell).removesuffix(".0"), name) else {}
        else:
            fields[name] = whole_number(cell, name) if DIMENSIONS[name] is int else str(cell).strip().lower()
    return canonical_dims(fields)


def _first(record: Mapping[str, Any], names: Iterable[str]) -> Any:
    return next((record[name] for name in names if record.get(name) not in (None, "")), None)


def _kind(record: Mapping[str, Any]) -> str | None:
    if (batch := _first(record, _BATCHES)) is not None and whole_number(batch, "the batch") > 1:
        return "batched"
    if record.get("curable") is not None and not truth(record["curable"], "curable"):  # misses, saved as a table
        return "no row could cover it"
    named = kind_of(record.get("op"))  # which may as well be a layer's name
    refuse_mistyped_op(named)
    kind = named if is_dtype(named) else kind_of(_first(record, _DTYPES))
    return Op.FP8_TENSOR if kind == FP8 and truth(record.get("scaleab"), "scaleAB") else kind
