"""The measuring process. It answers requests from a pipe until a kernel corrupts its CUDA context."""

import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from dispatch.backends import get_backend
from dispatch.backends.engine_moe.backend import own_configs
from tuning_tables import DeviceLimits, Entry, GemmDispatchError, Table

from .measurer import USUAL_RACES, GpuBusyError, MeasureError, RaceOptions
from .processes import follow_parent
from .rivals.installed import race_only

if TYPE_CHECKING:
    from .racer import Racer

NOBODY = -1
"""The value of `running` while no config is on its first run."""


RacerFactory = Callable[[int, DeviceLimits], "Racer"]


def open_racer(index: int, limits: DeviceLimits, options: RaceOptions = USUAL_RACES) -> "Racer":
    from .racer import Racer

    race_only(options.rivals)
    return Racer(index, limits, alone=options.alone)


def _use_table(table: Table) -> None:
    """Put a table before all others for this process's dispatched calls."""
    from dispatch import runtime

    runtime.current().add_tables([Entry(table, "this sweep", position=-1)])


def serve(pipe: Connection, running: Any, factory: RacerFactory, index: int, limits: DeviceLimits) -> None:
    """Answer requests with ("ok", value), ("error", message), ("busy", message), or ("fatal", message).

    It exits after the last. `running` is shared memory that holds the index of the config now on its first run, so that
    a crash is blamed on it.
    """
    follow_parent()

    def announce(at: int | None) -> None:
        running.value = NOBODY if at is None else at

    try:
        racer = factory(index, limits)
        pipe.send(("ok", None))
        while True:
            verb, subject, *rest = pipe.recv()
            try:
                if verb == "race":
                    pipe.send(("ok", racer.race(subject, rest[0], rest[1], announce)))
                elif verb == "own_configs":
                    pipe.send(("ok", own_configs(subject, rest[0])))
                elif verb == "use_table":
                    _use_table(subject)
                    pipe.send(("ok", None))
                else:
                    pipe.send(("ok", get_backend(rest[0]).space(subject, limits, rest[1])))
            except MeasureError as error:
                pipe.send(("error", str(error)))
            except GpuBusyError as error:
                pipe.send(("busy", str(error)))
            except GemmDispatchError:
                if verb != "space":
                    raise
                pipe.send(("ok", []))  # the backend's library is missing
    except EOFError:
        pass
    except Exception as error:
        pipe.send(("fatal", f"{type(error).__name__}: {(str(error).splitlines() or [''])[0]}"))
    os._exit(0)  # tearing a corrupt context down may hang
