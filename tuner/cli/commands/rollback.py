"""`tuner rollback`."""

from .. import options
from ..output import JsonFlag
from .promote import Moved, Name, move


def command(
    name: Name,
    server: options.Server,
    device: options.Device = None,
    channel: Moved = "stable",
    as_json: JsonFlag = False,
) -> None:
    """Point a channel back at the revision that it had before. Each further rollback goes further back.

    \b
    Examples:
      tuner rollback llama_8b_fp8 --device h100 --server http://127.0.0.1:8642
    """
    move("rollback", server, device, name, {"channel": channel}, as_json)
