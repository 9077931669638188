"""`tuner pull`."""

from pathlib import Path
from typing import Annotated

import typer

from tuning_tables import InputError, device_slug, merge_table, write_table
from tuning_tables.files import user_tables_dir

from .. import options
from ..output import JsonFlag, print_json, say


def command(
    server: options.Server,
    names: Annotated[list[str] | None, typer.Argument(help="Tables by name; by default all.")] = None,
    device: options.Device = None,
    channel: options.Channel = None,
    out: Annotated[Path | None, typer.Option(help="The folder of tables; by default the one dispatch reads.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Drop the local rows instead of merging.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Copy a server's tables into a folder.

    \b
    Examples:
      tuner pull --server http://127.0.0.1:8642 --device h100
      tuner pull llama_8b_fp8 --server http://127.0.0.1:8642 --channel canary --out tables
    """
    client, slug = options.connect(server, channel), None if device is None else device_slug(device)
    chosen = [
        each for each in client.revisions() if slug in (None, each.device) and each.name in (names or [each.name])
    ]
    if missing := set(names or ()) - {each.name for each in chosen}:
        raise InputError(f"the server has no table {min(missing)}{f' for {slug}' if slug else ''}")
    tables, store = [client.table(each) for each in chosen], write_table if replace else merge_table
    paths = [store(table, (out or user_tables_dir()).expanduser()) for table in tables]
    written = [each.model_dump() | {"path": str(path)} for each, path in zip(chosen, paths, strict=True)]
    if as_json:
        print_json(written)
    else:
        say("\n".join(f"revision {each['revision']} to {each['path']}" for each in written) or "There are no tables.")
