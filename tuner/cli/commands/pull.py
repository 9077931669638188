"""`tuner pull`: copying a server's tables into a folder."""

from typing import Annotated

import typer

from tuning_tables import InputError, device_slug
from tuning_tables.catalog import is_shipped

from .. import options, table_folder
from ..output import JsonFlag, note, print_json, say


def command(
    server: options.Server,
    names: Annotated[list[str] | None, typer.Argument(help="Tables by name; by default all.")] = None,
    device: options.Device = None,
    channel: options.Channel = None,
    out: table_folder.Out = None,
    replace: table_folder.Replace = False,
    as_json: JsonFlag = False,
) -> None:
    """Copy a server's tables into a folder. Local rows that were measured later stay.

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
    if out or names:
        tables = [client.table(each) for each in chosen]
    else:  # shipped rows in the user's folder would outrank those of later releases
        users = ((each, client.served(each).users_rows()) for each in chosen if not each.shipped)
        own = [(each, table) for each, table in users if not is_shipped(table)]
        if len(own) < len(chosen):
            note(f"{len(chosen) - len(own)} of the server's tables are shipped ones, and are not copied.")
        chosen, tables = [each for each, _ in own], [table for _, table in own]
    paths = table_folder.store_tables(tables, out, replace)
    written = [each.model_dump() | {"path": str(path)} for each, path in zip(chosen, paths, strict=True)]
    if as_json:
        print_json(written)
    else:
        say("\n".join(f"revision {each['revision']} to {each['path']}" for each in written) or "Nothing to copy.")
