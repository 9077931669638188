"""`tuner switch`: turning gemm-dispatch off or on for all of a server's hosts."""

from typing import Annotated

import typer

from tuning_tables import InputError

from .. import options
from ..output import JsonFlag, print_json, say


def command(
    server: options.Server,
    position: Annotated[str | None, typer.Argument(metavar="[on|off]", help="With neither, it is only shown.")] = None,
    message: Annotated[str, typer.Option("--message", "-m", help="Why. Each host logs it.")] = "",
    as_json: JsonFlag = False,
) -> None:
    """Turn gemm-dispatch off or on for each host of a server, from its next start. It needs TUNER_TOKEN.

    \b
    Examples:
      tuner switch off -m "Looking into a latency regression" --server http://127.0.0.1:8642
      tuner switch on --server http://127.0.0.1:8642
    """
    if position not in (None, "on", "off"):
        raise InputError("the switch is on or off")
    client = options.connect(server)
    switch = client.switch() if position is None else client.set_switch(position == "on", message)
    if as_json:
        print_json(switch.model_dump())
    else:
        say(f"The fleet is switched {'on' if switch.on else 'off'}{switch.credit}")
        say("Hosts follow the switch when they next start. Those of release 0.2.0 ignore it.")
