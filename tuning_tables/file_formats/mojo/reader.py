"""Making tables from MAX's rows."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from ...codec import explain
from ...configs import Sm90Config
from ...configs.sm90 import MOJO_FIELDS
from ...devices import DEFAULT_DEVICE, DeviceLimits, device_slug, known_limits
from ...errors import InputError
from ...ops import MAX_DIMENSION, TUNABLE_OPS, Op
from ...rows import Dimension, Origin, Row, Text
from ...table import Table, check_name, name_from, range_fault
from ..results import Imported, LeftOut
from .scanner import Listing, MaxRow, scan

MAX_BYTES = 16 << 20

_FP8_MMA_K = 32
# MAX's dispatcher, not its list, says which weights these wildcard rows are for.
_ADMITTED = {"llama_8b_fp8": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))}

_Integer = Annotated[int, Field(strict=True)]
_Model = TypeVar("_Model", bound=BaseModel)


class _ListMark(BaseModel):
    """What the comment before an exported list says about it."""

    table: Text | None = None
    op: Op | None = None
    device: Text = DEFAULT_DEVICE
    limits: DeviceLimits | None = None
    shapes: tuple[tuple[Dimension, Dimension], ...] | None = None
    source: Text = "Modular MAX"


class _Extent(BaseModel):
    M: Annotated[_Integer, Field(ge=1)]
    N: _Integer
    K: _Integer
    m_min: Dimension = 1


def is_mojo(head: str) -> bool:
    return "TuningConfigSM90" in head


def read_mojo(text: str, *, ops: Sequence[Op], device: str | None, skip_illegal: bool, default_name: str) -> Imported:
    """Return an opt-in table for each list. The lists of one export come together again as one table."""
    lists: dict[tuple[str, int], list[MaxRow]] = defaultdict(list)
    for found in scan(text):
        lists[found.listing.name, found.listing.line].append(found)
    if not lists:
        raise InputError("it has no TuningConfigSM90(...) rows")
    tables: dict[tuple[str, str], Table] = {}
    rows: dict[tuple[str, str], list[tuple[int, Row]]] = defaultdict(list)
    for members in lists.values():
        listing = members[0].listing
        mark = _validated(_ListMark, listing.marked, listing.line)
        if ops and mark.op and mark.op not in ops:
            continue
        table = _empty_table(listing, mark, device, default_name)
        tables.setdefault((table.name, table.device), table)
        named = [op for op in TUNABLE_OPS if table.name.endswith(f"_{op}")]
        origin = Origin(source=mark.source)
        for member in members:
            rows[table.name, table.device] += _rows(member, [mark.op] if mark.op else ops or named, origin)
    left_out: list[LeftOut] = []
    filled = [
        replace(table, rows=tuple(_bucketed(rows[key], table, skip_illegal, left_out))) for key, table in tables.items()
    ]
    return Imported(tuple(table for table in filled if table.rows), tuple(left_out))


def _empty_table(listing: Listing, mark: _ListMark, device: str | None, default_name: str) -> Table:
    stem = re.sub(r"^_*get_|_list(?=_|$)", "", listing.name)
    name = check_name(mark.table or name_from(stem or default_name))
    slug = device_slug(device or mark.device)
    limits = mark.limits if mark.limits and slug == device_slug(mark.device) else known_limits(slug)
    shapes = _ADMITTED.get(name, ()) if mark.shapes is None else mark.shapes
    return Table(name, slug, limits, shapes=shapes, opt_in=True)


def _rows(found: MaxRow, ops: Sequence[Op], origin: Origin) -> list[tuple[int, Row]]:
    extent = _validated(_Extent, found.marked | found.arguments, found.line)
    fields = {name: value for name, value in found.arguments.items() if name in MOJO_FIELDS}
    config = _validated(Sm90Config, fields, found.line)
    ops = ops or ([Op.FP8_TENSOR, Op.FP8_ROW] if config.mma_shape[2] == _FP8_MMA_K else [Op.BF16])
    m = extent.M if extent.M <= MAX_DIMENSION else None
    return [(found.line, Row(op, extent.m_min, m, extent.N, extent.K, config, origin=origin)) for op in ops]


def _bucketed(found: list[tuple[int, Row]], table: Table, skip_illegal: bool, left_out: list[LeftOut]) -> Iterator[Row]:
    """Yield the rows, each starting where the one below ends, since MAX takes the least M that is large enough."""
    groups: dict[object, list[tuple[int, Row]]] = defaultdict(list)
    for line, row in sorted(found, key=lambda entry: list(Op).index(entry[1].op)):
        groups[row.key].append((line, row))
    for group in groups.values():
        covered = 0
        for line, row in sorted(group, key=lambda entry: entry[1].m or MAX_DIMENSION + 1):
            top = row.m or MAX_DIMENSION + 1
            if top == covered:
                left_out.append(LeftOut(f"line {line} ({row})", "an earlier row has the same M, N and K"))
                continue
            row, covered = replace(row, m_min=max(row.m_min, covered + 1)), top
            fault = range_fault(row) or table.illegal_reason(row)
            if fault is None:
                yield row
            elif skip_illegal:
                left_out.append(LeftOut(f"line {line} ({row})", fault))
            else:
                raise InputError(f"line {line} ({row}): {fault}; --skip-illegal imports the other rows")


def _validated(model: type[_Model], values: dict[str, Any], line: int) -> _Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(f"line {line}: {explain(error)}") from None
