"""`tuner promote`: pointing a server's channel at a revision."""

from typing import Annotated, Any

import typer

from tuning_tables import InputError, device_slug

from .. import options
from ..output import JsonFlag, note, print_json, say

Moved = Annotated[str, typer.Option("--channel", help="The channel to move.")]


def command(
    server: options.Server,
    name: Annotated[str | None, typer.Argument(help="The table's name on the server.")] = None,
    device: options.Device = None,
    revision: Annotated[int | None, typer.Option(min=1, help="By default the one on canary.")] = None,
    channel: Moved = "stable",
    shipped: Annotated[
        bool, typer.Option("--shipped", help="Promote all new shipped rows that wait on canary.")
    ] = False,
    force: options.Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Point a channel at a revision. It needs TUNER_TOKEN.

    The server refuses a revision that would make an engine slower, or displace a waiting canary.

    \b
    Examples:
      tuner promote llama_8b_fp8 --device h100 --server http://127.0.0.1:8642
      tuner promote llama_8b_fp8 --device h100 --revision 3 --server http://127.0.0.1:8642
      tuner promote --shipped --server http://127.0.0.1:8642
    """
    if shipped and (name, revision, channel) == (None, None, "stable"):
        _promote_shipped(server, device, force, as_json)
    elif name is not None and not shipped:
        move("promote", server, device, name, {"channel": channel, "revision": revision, "force": force}, as_json)
    else:
        raise InputError("give a table's name; or --shipped, which goes with no name, --revision or --channel")


def _promote_shipped(server: str, device: str | None, force: bool, as_json: bool) -> None:
    """Promote each waiting upgrade. One that is refused does not stop the others, and makes the exit status 2."""
    from tuning_tables.remote import ServerError

    client, slug, done = options.connect(server, "canary"), device and device_slug(device), []
    upgrades = (each for each in client.revisions() if each.upgrade and slug in (None, each.device))
    waiting = [each for each in upgrades if "stable" not in each.channels]
    for each in waiting:
        try:
            done.append(client.move("promote", each.device, each.name, {"revision": each.revision, "force": force}))
        except ServerError as error:
            if error.status != 409:
                raise
            note(f"{each.device}/{each.name} stays on canary: {error}")
    if as_json:
        print_json([each.model_dump() for each in done])
    else:
        lines = [f"{each.device}/{each.name} is at revision {each.revision} on stable." for each in done]
        say("\n".join(lines) or "No shipped rows were promoted.")
    if len(done) < len(waiting):
        raise typer.Exit(2)


def move(verb: str, server: str, device: str | None, name: str, body: dict[str, Any], as_json: bool) -> None:
    """Ask the server to promote, roll back or withdraw a table, and print the channel's new revision."""
    client = options.connect(server, "canary")  # which lists every table
    device = options.device_on_server(client, name, device)
    if verb == "withdraw":
        done = options.connect(server, body["channel"]).withdraw(device, name)
    else:
        done = client.move(verb, device, name, body)
    if as_json:
        print_json(done.model_dump())
    else:
        say(f"{done.device}/{done.name} is at revision {done.revision} on {body['channel']}.")
