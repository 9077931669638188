"""`tuner serve`: starting the table server."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from tuning_tables import InputError
from tuning_tables.codec import explain
from tuning_tables.files import data_dir, expanded

from ..output import note


def command(
    data: Annotated[Path | None, typer.Option(envvar="TUNER_DATA", help="The folder of its SQLite database.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8642,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    database: Annotated[
        str | None, typer.Option(metavar="URL", envvar="TUNER_DATABASE", help="A PostgreSQL URL.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, max=64)] = 1,
    private_reads: Annotated[
        bool | None,
        typer.Option(
            "--private-reads/--public-reads",
            help="Whether reading needs a token too. By default it does beyond loopback, if a token is set.",
        ),
    ] = None,
    allow_replayed: Annotated[bool, typer.Option("--allow-replayed", help="Accept replayed rows.")] = False,
    read_rate: Annotated[int | None, typer.Option(min=1, help="Reads a second for each client; 20,000.")] = None,
    write_rate: Annotated[int | None, typer.Option(min=1, help="Writes a second for each client; 1,000.")] = None,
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

    given = {
        "data": expanded(data or data_dir() / "server"),
        "database": database,
        "private_reads": private_reads,
        "allow_replayed": allow_replayed or None,
        "reads_per_second": read_rate,
        "writes_per_second": write_rate,
    }
    try:
        settings = Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise InputError(explain(error).replace("Value error, ", "")) from None

    def announce(url: str, final: Settings) -> None:
        remark = "" if final.token else " Nobody can publish, since TUNER_TOKEN is not set."
        remark += " Reading needs a token too; --public-reads lifts that." if final.private_reads else ""
        note(f"Serving at {url}{remark and '.'}{remark}")

    serve(settings, host, port, workers, announce)
