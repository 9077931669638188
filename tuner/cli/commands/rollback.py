"""`tuner rollback`: returning a server's channel to its previous revision."""

from typing import Annotated

import typer

from .. import options
from ..output import JsonFlag
from .promote import Moved, move


def command(
    name: Annotated[str, typer.Argument(help="The table's name on the server.")],
    server: options.Server,
    device: options.Device = None,
    channel: Moved = "stable",
    withdraw: Annotated[bool, typer.Option("--withdraw", help="Publish it with no rows instead.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Point a channel back at the revision that it had before. Each further rollback goes further back.

    \b
    Examples:
      tuner rollback llama_8b_fp8 --device h100 --server http://127.0.0.1:8642
      tuner rollback misses --withdraw --server http://127.0.0.1:8642
    """
    move("withdraw" if withdraw else "rollback", server, device, name, {"channel": channel}, as_json)
