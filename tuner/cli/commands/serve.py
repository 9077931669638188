"""`tuner serve`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from tuning_tables import InputError
from tuning_tables.files import data_dir

from ..output import note


def command(
    data: Annotated[Path | None, typer.Option(help="The folder of its SQLite database.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8642,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    database: Annotated[str | None, typer.Option(metavar="URL", envvar="TUNER_DATABASE", help="PostgreSQL.")] = None,
    workers: Annotated[int, typer.Option(min=1, max=64)] = 1,
    private_reads: Annotated[bool, typer.Option("--private-reads", help="Reading needs a token too.")] = False,
    allow_replayed: Annotated[bool, typer.Option("--allow-replayed", help="Accept replayed rows.")] = False,
    read_rate: Annotated[int, typer.Option(min=1, help="Reads a second for each client.")] = 20_000,
    write_rate: Annotated[int, typer.Option(min=1, help="Writes a second for each client.")] = 1000,
) -> None:
    """Serve tables over REST, and collect a fleet's misses.

    TUNER_TOKEN lets its holder publish; with none set, nobody can. TUNER_HOST_TOKEN only reads and reports.

    \b
    Examples:
      TUNER_TOKEN=secret tuner serve --data ./data --port 8642
      tuner serve --database postgresql://tuner@db/tables --workers 4 --host 0.0.0.0
    """
    from gemm_dispatch_server import Settings
    from gemm_dispatch_server.run import serve

    token, host_token = (os.environ.get(name, "").strip() or None for name in ("TUNER_TOKEN", "TUNER_HOST_TOKEN"))
    try:
        settings = Settings(
            data=(data or data_dir() / "server").expanduser(),
            database=database,
            token=token,
            host_token=host_token,
            private_reads=private_reads,
            allow_replayed=allow_replayed,
            reads_per_second=read_rate,
            writes_per_second=write_rate,
        )
    except ValidationError as error:
        raise InputError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    remark = "" if token else " Nobody can publish, since TUNER_TOKEN is not set."
    serve(settings, host, port, workers, lambda url: note(f"Serving at {url}{remark and '.'}{remark}"))
