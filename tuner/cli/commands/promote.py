"""`tuner promote`: pointing a server's channel at a revision."""

from typing import Annotated, Any

import typer

from tuning_tables import InputError

from .. import options
from ..output import JsonFlag, print_json, say

Name = Annotated[str, typer.Argument(help="The table's name on the server.")]
Moved = Annotated[str, typer.Option("--channel", help="The channel to move.")]


def command(
    name: Name,
    server: options.Server,
    device: options.Device = None,
    revision: Annotated[int | None, typer.Option(min=1, help="By default the one on canary.")] = None,
    channel: Moved = "stable",
    as_json: JsonFlag = False,
) -> None:
    """Point a channel at a revision. It needs TUNER_TOKEN.

    \b
    Examples:
      tuner promote llama_8b_fp8 --device h100 --server http://127.0.0.1:8642
      tuner promote llama_8b_fp8 --device h100 --revision 3 --server http://127.0.0.1:8642
    """
    move("promote", server, device, name, {"channel": channel, "revision": revision}, as_json)


def move(verb: str, server: str, device: str | None, name: str, body: dict[str, Any], as_json: bool) -> None:
    """Ask the server to promote, roll back or withdraw a table, and print the channel's new revision."""
    client = options.connect(server, "canary")  # which lists every table
    if device is None:
        devices = sorted({each.device for each in client.revisions() if each.name == name})
        if len(devices) != 1:
            raise InputError(
                f"choose --device from {', '.join(devices)}" if devices else f"the server has no table {name}"
            )
        (device,) = devices
    if verb == "withdraw":
        done = options.connect(server, body["channel"]).withdraw(device, name)
    else:
        done = client.move(verb, device, name, body)
    if as_json:
        print_json(done.model_dump())
    else:
        say(f"{done.device}/{done.name} is at revision {done.revision} on {body['channel']}.")
