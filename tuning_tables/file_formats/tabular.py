"""A table as CSV or Parquet, one record to a row, with nothing lost.

Free text occurs only inside JSON cells, which start with a brace, so no spreadsheet takes any of it for a formula.
"""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .. import codec
from ..devices import device_slug, known_limits
from ..errors import InputError
from ..keys import DIMENSIONS
from ..table import FORMAT, Table
from .records import Record, json_object, truth, whole_number
from .text_files import faults_at

_COLUMNS = {
    "table": "string",
    "device": "string",
    "op": "string",
    "m_min": "int64",
    "m": "int64",
    "n": "int64",
    "k": "int64",
    "batch_invariant": "bool",
    "time_us": "float64",
    "baseline_us": "float64",
    "config": "string",
    "origin": "string",
    "foreign_row": "string",
    "header": "string",
}
REQUIRED = ("table", "device", "op", "m", "n", "k", "config")


def columns() -> dict[str, str]:
    """Return the name and the Arrow type of each column."""
    return _COLUMNS | {name: "int64" if kind is int else "string" for name, kind in DIMENSIONS.items()}


def to_csv(table: Table) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns()), lineterminator="\n")
    writer.writeheader()
    writer.writerows(_records(table))
    return text.getvalue().encode()


def to_parquet(table: Table) -> bytes:
    import pyarrow
    import pyarrow.parquet

    content = io.BytesIO()
    records = pyarrow.Table.from_pylist(list(_records(table)), pyarrow.schema(list(columns().items())))
    pyarrow.parquet.write_table(records, content, compression="zstd")
    return content.getvalue()


def from_records(records: Iterable[Record]) -> list[Table]:
    """Return the tables in some records: one for each name and device."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for count, (place, record) in enumerate(records, 1):
        if count > codec.MAX_ROWS:
            raise InputError(f"more rows than the limit of {codec.MAX_ROWS}")
        cells = {name: value for name, value in record.items() if value not in (None, "")}
        with faults_at(place):
            name, device = str(_needed(cells, "table")), device_slug(str(_needed(cells, "device")))
            if (name, device) not in found:
                found[name, device] = _header(cells, device) | {"name": name, "device": device, "rows": []}
            if "foreign_row" in cells:
                found[name, device]["rows"].append(_object(cells, "foreign_row"))
            elif cells.keys() & {"op", "n", "k", "config"}:
                found[name, device]["rows"].append(_row(cells))
    return [codec.from_json(stored, f"table {name[:100]}") for (name, _), stored in found.items()]


def _records(table: Table) -> Iterator[dict[str, Any]]:
    stored = codec.to_json(table)
    rows = stored.pop("rows")
    # The header stands in every record, so that any selection of records is a table too.
    common = {"table": stored.pop("name"), "device": stored.pop("device"), "header": json.dumps(stored)}
    for row in rows[: len(table.rows)]:
        nested = {name: json.dumps(row[name]) for name in ("config", "origin")}
        yield common | {"batch_invariant": False} | row | nested
    for row in rows[len(table.rows) :]:
        yield common | {"foreign_row": json.dumps(row)}
    if not rows:
        yield common


def _header(cells: Mapping[str, Any], device: str) -> dict[str, Any]:
    if "header" in cells:
        return _object(cells, "header")
    return {"format": FORMAT, "limits": known_limits(device).model_dump(), "opt_in": True}


def _row(cells: Mapping[str, Any]) -> dict[str, Any]:
    unbounded = str(cells.get("m", "MAX_M")).upper() == "MAX_M"
    dims = {name: kind for name, kind in DIMENSIONS.items() if name in cells}
    return {
        **{name: whole_number(cells[name], name) if kind is int else str(cells[name]) for name, kind in dims.items()},
        "op": str(_needed(cells, "op")).lower(),
        "m_min": whole_number(cells.get("m_min", 1), "m_min"),
        "m": None if unbounded else whole_number(cells["m"], "m"),
        "n": whole_number(_needed(cells, "n"), "n"),
        "k": whole_number(_needed(cells, "k"), "k"),
        "batch_invariant": truth(cells.get("batch_invariant"), "batch_invariant"),
        "config": _object(cells, "config"),
        "time_us": _micros(cells, "time_us"),
        "baseline_us": _micros(cells, "baseline_us"),
        "origin": _object(cells, "origin") if "origin" in cells else {},
    }


def _needed(cells: Mapping[str, Any], name: str) -> Any:
    if name not in cells:
        raise InputError(f"{name} is missing")
    return cells[name]


def _object(cells: Mapping[str, Any], name: str) -> dict[str, Any]:
    text = str(_needed(cells, name))
    return json_object(text, f"{name} must be a JSON object, not {text[:60]!r}")


def _micros(cells: Mapping[str, Any], name: str) -> float | None:
    if name not in cells:
        return None
    try:
        return float(str(cells[name]).replace(",", "."))
    except ValueError:
        raise InputError(f"{name} must be a number with no thousands separator, not {cells[name]!r:.40}") from None
