"""Putting tables from elsewhere into a folder, for `import` and `pull`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tuning_tables import Table, write_table
from tuning_tables.files import expanded, user_tables_dir
from tuning_tables.store import merge_into, preview_merge, table_path

from .output import note

Out = Annotated[Path | None, typer.Option(help="The folder of tables; by default the one dispatch reads.")]
Replace = Annotated[bool, typer.Option("--replace", help="Drop the local rows instead of merging.")]


def store_tables(tables: Sequence[Table], out: Path | None, replace: bool) -> list[Path]:
    """Check all the tables, then write them and return their paths. A merge keeps local rows measured later."""
    folder = expanded(out or user_tables_dir())
    if replace:
        return [write_table(table, folder) for table in tables]
    paths = [table_path(folder, table.device, table.name) for table in tables]
    for path, table in zip(paths, tables, strict=True):
        preview_merge(path, table, keep_later=True)
    for path, table in zip(paths, tables, strict=True):
        merge = merge_into(path, table, keep_later=True)
        if merge.outdated:
            note(f"{path} keeps later measurements in place of {merge.outdated} rows; --replace drops all its own")
        if merge.table.opt_in and not table.opt_in:
            note(f"{path} is opt-in, so it is used only when DISPATCH_TABLES names it")
    return paths
