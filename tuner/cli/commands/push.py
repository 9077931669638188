"""`tuner push`: publishing a table to a server."""

from typing import Annotated

import typer

from .. import options
from ..output import JsonFlag, print_json, say


def command(
    table: options.TableName,
    server: options.Server,
    device: options.Device = None,
    channel: options.Channel = None,
    replace: Annotated[bool, typer.Option("--replace", help="Drop the server's rows instead of merging.")] = False,
    message: Annotated[str, typer.Option("--message", "-m", help="A note to store with the revision.")] = "",
    force: options.Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Publish a table as a new revision. It needs TUNER_TOKEN.

    The revision names you as TUNER_PUBLISHER, or else as user@host. The server refuses a table that would make an
    engine slower, or displace a waiting canary.

    \b
    Examples:
      tuner push llama_8b_fp8 --server http://127.0.0.1:8642
      tuner push h100-sxm/mine.json --server http://127.0.0.1:8642 --channel canary -m "New driver"
    """
    client = options.connect(server, channel)
    done = client.publish(options.open_table(table, device).table, merge=not replace, message=message, force=force)
    if as_json:
        print_json(done.model_dump())
    else:
        say(f"{done.device}/{done.name} is at revision {done.revision} on {client.address.channel}.")
