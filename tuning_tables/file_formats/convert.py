"""Importing and exporting tables: the choice of a reader or a writer for each file format."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from .. import codec
from ..devices import device_slug, known_limits
from ..errors import InputError
from ..ops import Op
from ..table import Table
from . import engine_moe, mojo, tabular
from .records import delimited_records, parquet_records
from .results import Exported, Imported, LeftOut
from .text_files import Source, open_source

_WRITERS: dict[str, Callable[[Table], Exported]] = {
    "mojo": mojo.write_mojo,
    "parquet": lambda table: Exported(tabular.to_parquet(table)),
    "csv": lambda table: Exported(tabular.to_csv(table)),
    "json": lambda table: Exported(codec.dumps(table).encode()),
}

_UNKNOWN = f"neither MAX's TuningConfigSM90 rows nor a table with the columns {', '.join(tabular.REQUIRED)}"


def export_table(table: Table, format: str) -> Exported:
    """Return the table as Mojo, Parquet, CSV or JSON. Only Mojo leaves rows out."""
    if (writer := _WRITERS.get(format.strip().lower())) is None:
        known = ", ".join([*_WRITERS, *engine_moe.ENGINE_FORMATS])
        raise InputError(f"unknown format {format[:40]!r}; choose from {known}")
    return writer(table)


def import_tables(
    path: Path | str,
    *,
    ops: Sequence[Op] = (),
    device: str | None = None,
    skip_illegal: bool = False,
    find_layer: engine_moe.LayerFinder | None = None,
) -> Imported:
    """Return the checked tables in a file of any export format, or in MAX's reference page.

    `ops` are given to rows that name none, and select among those that do. `device` replaces the file's own.
    `find_layer` supplies what the name of an engine's MoE config file leaves out.
    """
    ops, device = tuple(dict.fromkeys(ops)), None if device is None else device_slug(device)
    with open_source(path) as source:
        if engine_moe.is_engine_file(source):
            imported = _adapted([engine_moe.read_engine_file(source, find_layer, device)], ops, device, skip_illegal)
        elif source.is_parquet or not mojo.is_mojo(source.head):
            imported = _adapted(_whole_tables(source), ops, device, skip_illegal)
        else:
            text, name = source.whole(mojo.MAX_BYTES), source.path.stem
            imported = mojo.read_mojo(text, ops=ops, device=device, skip_illegal=skip_illegal, default_name=name)
        if not imported.tables or ((ops or imported.left_out) and not any(table.rows for table in imported.tables)):
            cause = f"; {imported.left_out[0]}" if imported.left_out else f" for {', '.join(ops)}" * bool(ops)
            raise InputError(f"it has no rows to import{cause}")
        for table in imported.tables:
            table.check()
    return imported


def _whole_tables(source: Source) -> list[Table]:
    if source.is_parquet:
        return tabular.from_records(parquet_records(source.path, codec.MAX_ROWS, tabular.columns()))
    if source.head.lstrip().startswith("{"):
        return [codec.loads(source.whole(codec.MAX_BYTES), "as a table")]
    return tabular.from_records(delimited_records(source.lines(), tabular.REQUIRED, _UNKNOWN))


def _adapted(tables: Sequence[Table], ops: Sequence[Op], device: str | None, skip_illegal: bool) -> Imported:
    """Return the tables cut down to `ops`, on `device`. A table moved to another device becomes opt-in."""
    adapted, left_out = [], []
    for table in (table.only(ops) for table in tables):
        if device and device != table.device:
            table = replace(table, device=device, limits=known_limits(device), opt_in=True)
        if skip_illegal:
            judged = [(row, table.illegal_reason(row)) for row in table.rows]
            left_out += [LeftOut(str(row), reason) for row, reason in judged if reason]
            table = replace(table, rows=tuple(row for row, reason in judged if not reason))
        adapted.append(table)
    return Imported(tuple(adapted), tuple(left_out))
