"""The fleet's switch: whether a host's table servers tell it to start without gemm-dispatch."""

import threading
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from tuning_tables import GemmDispatchError
from tuning_tables.files import write_atomically
from tuning_tables.remote import Client, Switch

from ..logs import warn_once
from ..settings import Settings
from .table_copy import folder_of


def server_says_off(url: str, settings: Settings) -> bool:
    """Return whether a server has switched this process off. It is asked once, for at most `startup_seconds`."""
    return _is_off(url, folder_of(url, settings), settings.server_token, settings.startup_seconds)


def keep_switch(switch: Switch, folder: Path) -> None:
    """Keep a server's switch on disk, for a start while that server is down."""
    with suppress(OSError):
        if switch != _kept(folder):
            write_atomically(folder / "switch", switch.model_dump_json().encode(), durable=False)


def _kept(folder: Path) -> Switch:
    try:
        return Switch.model_validate_json((folder / "switch").read_bytes())
    except (OSError, ValueError):
        return Switch(on=True)


@cache
def _is_off(url: str, folder: Path, token: str | None, seconds: float) -> bool:
    answers = [_kept(folder)]

    def ask() -> None:
        with suppress(GemmDispatchError), closing(Client(url, token, seconds)) as client:  # the first poll warns
            answers.append(client.switch())
            keep_switch(answers[-1], folder)

    with suppress(RuntimeError):  # no thread to be had
        asking = threading.Thread(target=ask, name="dispatch-switch", daemon=True)
        asking.start()
        asking.join(seconds)
    if not (switch := answers[-1]).on:
        warn_once(f"gemm-dispatch stays off in this process, since its fleet was switched off{switch.credit}")
    return not switch.on
