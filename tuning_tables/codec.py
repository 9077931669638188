"""Reading and writing the JSON form of a table, with limits on what an untrusted one may cost."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any, NoReturn, NotRequired

from pydantic import BaseModel, ConfigDict, FailFast, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from .configs import CONFIG_TYPES, Config, config_from_json
from .configs.base import Flag
from .devices import DeviceLimits, device_slug
from .errors import InputError, TableError
from .fallback_rows import stored_dims_fault
from .keys import DIMENSIONS, WeightKey, dims_of
from .ops import MAX_DIMENSION, TUNABLE_OPS, Op
from .rows import Dimension, ForeignRow, Micros, Origin, Row, Text
from .table import FORMAT, Table, check_name

MAX_BYTES = 256 << 20
MAX_ROWS = 500_000
MAX_NESTING = 16
_VALUES_IN_A_ROW = 128
_VALUES_BESIDE_ROWS = 250_000
_MAX_ORIGIN_LETTERS = 200_000

_Extent = Annotated[int, Field(strict=True, ge=-1, le=MAX_DIMENSION)]


class _Header(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: Text
    device: Text
    limits: DeviceLimits
    shapes: Annotated[list[tuple[Dimension, Dimension]], FailFast()] = []
    opt_in: Flag = False


class _StoredRow(TypedDict):
    op: Text
    m_min: NotRequired[Dimension]
    m: Dimension | None
    n: _Extent
    k: _Extent
    batch_invariant: NotRequired[Flag]
    config: dict[str, Any]
    time_us: NotRequired[Micros | None]
    baseline_us: NotRequired[Micros | None]
    origin: NotRequired[dict[str, Any]]


_ROW = TypeAdapter(_StoredRow)
_ROW_FIELDS = frozenset(_StoredRow.__annotations__)


def loads(text: str | bytes | bytearray, where: str = "table", max_rows: int | None = None) -> Table:
    """Parse and check a table's JSON text. `where` names the table in errors."""
    if len(text) > MAX_BYTES:
        raise TableError(f"{where}: larger than the limit of {MAX_BYTES >> 20} MB")
    _check_counts(text, where, max_rows or MAX_ROWS)
    try:
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        stored = json.loads(text, parse_constant=_refuse, object_hook=(early := _EarlyReader()))
        rows = stored.get("rows") if isinstance(stored, dict) else None
        if early.count != sum(isinstance(row, Row) for row in (rows if isinstance(rows, list) else ())):
            stored = json.loads(text, parse_constant=_refuse)  # something else looked like a row
    except RecursionError:
        raise TableError(f"{where}: nested deeper than the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise TableError(f"{where}: not valid JSON: {error}") from None
    return from_json(stored, where)


def from_json(stored: object, where: str = "table") -> Table:
    """Return the checked table in JSON that is already parsed. `where` names the table in errors."""
    try:
        return _table(stored)
    except InputError as error:
        raise TableError(f"{where}: {error}") from None


def to_json(table: Table) -> dict[str, Any]:
    """Return a table's stored form, as plain data."""
    return {
        "format": FORMAT,
        "name": table.name,
        "device": table.device,
        "limits": table.limits.model_dump(),
        **({"shapes": [list(shape) for shape in table.shapes]} if table.shapes else {}),
        **({"opt_in": True} if table.opt_in else {}),
        **table.extra,
        "rows": [row.to_json() for row in table.rows] + [row.to_json() for row in table.foreign_rows],
    }


def dumps(table: Table) -> str:
    """Return a table's stored text, with one row to a line."""
    return "".join(lines(table))


def lines(table: Table) -> Iterator[str]:
    """Yield a table's stored text in pieces, so that a large one is never held whole."""
    yield "{\n"
    for key, value in to_json(replace(table, rows=(), foreign_rows=())).items():
        yield '  "rows": [' if key == "rows" else f"  {json.dumps(key)}: {json.dumps(value)},\n"
    rows: Iterable[Row | ForeignRow] = chain(table.rows, table.foreign_rows)
    for at, row in enumerate(rows):
        yield f"{',' * bool(at)}\n    {json.dumps(row.to_json())}"
    yield "\n  ]\n}\n"


def digest_of(stored: bytes) -> str:
    """Return the digest by which a server names a table's stored text."""
    return hashlib.sha256(stored).hexdigest()[:32]


def explain(error: ValidationError) -> str:
    """Return the first fault that pydantic found, as "field: cause"."""
    first = error.errors(include_url=False)[0]
    place = ".".join(str(part)[:60] for part in first["loc"])
    return f"{place}: {first['msg']}" if place else first["msg"]


def _check_counts(text: str | bytes | bytearray, where: str, max_rows: int) -> None:
    """Refuse a text with too many rows or values before parsing it, which would hold up every thread."""
    if isinstance(text, str):
        rows, values = text.count('"config"'), text.count(",")
    else:
        narrow = text.replace(b"\0", b"") if b"\0" in text else text  # UTF-16 and UTF-32 count as UTF-8 does
        rows, values = narrow.count(b'"config"'), narrow.count(b",")
    if rows > max_rows:
        raise TableError(f"{where}: more rows than the limit of {max_rows}")
    if values > rows * _VALUES_IN_A_ROW + _VALUES_BESIDE_ROWS:
        raise TableError(f"{where}: not a table: more values outside rows than the limit of {_VALUES_BESIDE_ROWS}")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")


def _table(stored: object) -> Table:
    if not isinstance(stored, dict) or "format" not in stored:
        raise TableError('not a table: expected a JSON object with "format", "name", "device", "limits" and "rows"')
    version, stored_rows = stored["format"], stored.get("rows")
    if type(version) is not int or version < 1:
        raise TableError("format must be a positive whole number")
    if version > FORMAT:
        raise TableError(f"format {version} is newer than this release reads ({FORMAT}); upgrade gemm-dispatch")
    if not isinstance(stored_rows, list):
        raise TableError("rows must be a list")
    if len(stored_rows) > MAX_ROWS:
        raise TableError(f"more rows than the limit of {MAX_ROWS}")
    head = {key: value for key, value in stored.items() if key not in ("format", "rows")}
    _check_kept(head)
    try:
        header = _Header.model_validate(head)
    except ValidationError as error:
        raise TableError(explain(error)) from None
    reader = RowReader()
    read = [(at, row if isinstance(row, Row) else reader.read(row, at)) for at, row in enumerate(stored_rows, 1)]
    table = Table(
        name=check_name(header.name),
        device=device_slug(header.device),
        limits=header.limits,
        rows=tuple(row for _, row in read if isinstance(row, Row)),
        shapes=tuple(header.shapes),
        opt_in=header.opt_in,
        foreign_rows=tuple(row for _, row in read if isinstance(row, ForeignRow)),
        extra=header.model_extra or {},
    )
    table.check([number for number, row in read if isinstance(row, Row)])
    return table


def _check_kept(value: object, depth: int = 0) -> None:
    """Check a value that this release keeps without understanding it, so that it can be written again."""
    if depth > MAX_NESTING:
        raise TableError(f"nested deeper than the limit of {MAX_NESTING} levels")
    if isinstance(value, float) and value - value != 0:
        raise TableError("a number is out of range")
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_kept(inner, depth + 1)


class RowReader:
    """Reads stored rows. Equal configs and origins share one object, which keeps large tables small."""

    def __init__(self) -> None:
        self._configs: dict[str, Config] = {}
        self._origins: dict[str, Origin] = {}

    def read(self, stored: Any, number: int) -> Row | ForeignRow:
        """Return one stored row, checked field by field. `number` names the row in errors."""
        part = ""
        try:
            fields = _ROW.validate_python(stored)
            invariant, dims = fields.get("batch_invariant", False), dims_of(stored)
            key = WeightKey(fields["op"], fields["n"], fields["k"], invariant, dims)
            if unknown := _unknown(stored, key):
                _check_kept(stored)
                return ForeignRow(stored, unknown, None if _unknown_fields(stored, key) else key)
            part = "config."
            if (config := self._configs.get(text := json.dumps(fields["config"]))) is None:
                config = self._configs[text] = config_from_json(fields["config"])
            part = "origin."
            if (origin := self._origins.get(text := json.dumps(fields.get("origin", {})))) is None:
                if len(text) > _MAX_ORIGIN_LETTERS:
                    raise TableError(f"origin: longer than the limit of {_MAX_ORIGIN_LETTERS} characters")
                origin = self._origins[text] = Origin.model_validate(fields.get("origin", {}))
        except ValidationError as error:
            if unknown := _unknown_member(error):
                _check_kept(stored)
                return ForeignRow(stored, unknown, key)
            raise TableError(f"row {number}: {part}{explain(error)}") from None
        except RecursionError:
            raise TableError(f"row {number}: nested deeper than the limit of {MAX_NESTING} levels") from None
        except TableError as error:
            raise TableError(f"row {number}: {error}") from None
        times = fields.get("time_us"), fields.get("baseline_us")
        return Row(Op(key.op), fields.get("m_min", 1), fields["m"], *key.shape, config, *times, origin, invariant, dims)


class _EarlyReader:
    """A JSON hook that turns valid rows into `Row`s during parsing, so that they are never all held as dicts."""

    def __init__(self) -> None:
        self._reader = RowReader()
        self._sound = True
        self.count = 0

    def __call__(self, stored: dict[str, Any]) -> object:
        if "config" not in stored or not self._sound:
            return stored
        try:
            row = self._reader.read(stored, 0)
        except (TableError, TypeError):  # it is read again, in its turn and with its number
            self._sound = False
            return stored
        self.count += isinstance(row, Row)
        return row if isinstance(row, Row) else stored


_CONFIG_FIELDS = {backend: {"backend", *kind.model_fields} for backend, kind in CONFIG_TYPES.items()}
_ORIGIN_FIELDS = set(Origin.model_fields)


def _unknown_fields(stored: Mapping[str, Any], key: WeightKey) -> set[str]:
    """Return a row's fields that this release does not know. Any may be a dimension, so such a row has no key."""
    return {*(stored.keys() - _ROW_FIELDS - DIMENSIONS.keys()), *key.unknown_dims}


def _unknown(stored: Mapping[str, Any], key: WeightKey) -> str | None:
    """Return what this release does not know about a stored row, or None if it can use the row."""
    backend = stored["config"].get("backend")
    if not isinstance(backend, str):
        raise TableError("config.backend: the backend's name is required")
    if stored["op"] not in TUNABLE_OPS:
        return f"op {stored['op']!r}"
    if backend not in CONFIG_TYPES:
        return f"backend {backend[:60]!r}"
    fields = (
        _unknown_fields(stored, key)
        or stored["config"].keys() - _CONFIG_FIELDS[backend]
        or stored.get("origin", {}).keys() - _ORIGIN_FIELDS
    )
    if fields:
        return f"field {min(fields)[:60]!r}"
    fault = stored_dims_fault(Op(key.op), key.dims)
    return fault and f"key ({fault})"


def _unknown_member(error: ValidationError) -> str | None:
    """Return the enum member or nested field that a later release may have added, if that is the only fault."""
    faults = error.errors(include_url=False)
    if all(fault["type"] == "extra_forbidden" for fault in faults):
        return f"field {str(faults[0]['loc'][-1])[:60]!r}"
    for fault in faults:
        name = fault["input"]
        if fault["type"] != "enum" or not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,59}", name, re.A):
            return None
        if f"'{name.lower()}'" in fault["ctx"]["expected"].lower():  # a known name, mistyped
            return None
    return f"{faults[0]['loc'][0]} {faults[0]['input']!r}"
