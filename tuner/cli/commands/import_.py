"""`tuner import`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tuning_tables import InputError, merge_table, read_table
from tuning_tables.files import user_tables_dir
from tuning_tables.formats import import_tables
from tuning_tables.store import table_path
from tuning_tables.table import check_name

from .. import options
from ..output import JsonFlag, note, print_json, say


def command(
    file: Annotated[Path, typer.Argument(help="MAX's reference page or .mojo source, or a file from `tuner export`.")],
    op: options.Ops = None,
    device: options.Device = None,
    out: Annotated[Path | None, typer.Option(help="The folder of tables; by default the one dispatch reads.")] = None,
    name: Annotated[str | None, typer.Option(help="Another name, where the file holds one table.")] = None,
    skip_illegal: Annotated[bool, typer.Option("--skip-illegal", help="Leave out rows that cannot run.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Read tables from another format, and merge them into a folder.

    MAX's FP8 rows become fp8_tensor and fp8_row rows for h100-sxm, unless --op and --device say otherwise. They
    serve only when DISPATCH_TABLES names their table.

    \b
    Examples:
      tuner import dispatch.mojo --out tables
      tuner import llama_8b_fp8.parquet
    """
    tables, left_out = import_tables(file, ops=options.parse_ops(op), device=device, skip_illegal=skip_illegal)
    if name is not None:
        if len(tables) > 1:
            raise InputError(f"--name needs one table, and the file holds {', '.join(each.name for each in tables)}")
        tables = (replace(tables[0], name=check_name(name)),)
    folder = (out or user_tables_dir()).expanduser()
    for table in tables:  # all are checked before any is written
        if (path := table_path(folder, table.device, table.name)).exists():
            if table.opt_in and not read_table(path).opt_in:
                raise InputError(f"{path} holds tuned rows, which the import would replace; choose another --out")
            read_table(path).merged_with(table).check()
    written = [
        {"name": table.name, "device": table.device, "rows": len(table.rows), "path": str(merge_table(table, folder))}
        for table in tables
    ]
    for each in left_out:
        note(f"left out: {each}")
    if as_json:
        print_json(written)
    else:
        say("\n".join(f"{each['rows']} rows merged into {each['path']}" for each in written))
