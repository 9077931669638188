"""An engine in a process of its own, since the plugin is switched for a whole process."""

import multiprocessing
import os
import signal
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..measure.processes import follow_parent
from .agreement import Scored
from .base import LOOPBACK_ONLY, START_SECONDS, EngineError, Prompts, Setup

_CALL_SECONDS, _CLOSING_SECONDS = 900, 5


class EngineProcess:
    """A child process that runs an `Engine`. It starts at once, and all that the engine prints goes to `log`."""

    def __init__(self, module: str, setup: Setup, *, plugin: bool, log: Path) -> None:
        """`module` must have a `start`, which takes the setup and returns an `Engine`."""
        context, self._log = multiprocessing.get_context("spawn"), log
        self._name = f"the engine {'with' if plugin else 'without'} the plugin"
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, module, setup, plugin, log))
        self._process.start()
        far_end.close()

    def wait_until_started(self) -> str:
        """Wait until the engine has started, and return its version."""
        return str(self._answer(START_SECONDS))

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `Engine`, and return its result."""
        with suppress(OSError):  # the answer says that it has ended
            self._pipe.send((method, arguments))
        return self._answer(_CALL_SECONDS)

    def score(self, prompts: Prompts, tokens: int, number: int) -> list[Scored]:
        return list(self.call("score", prompts, tokens, number))

    def on_workers(self, task: str, *arguments: Any) -> list[Any]:
        return list(self.call("on_workers", task, *arguments))

    def close(self) -> None:
        """Give the engine a moment to exit, and then kill its process group, which includes its workers."""
        self._pipe.close()
        self._process.join(_CLOSING_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid or 0, signal.SIGKILL)
        self._process.kill()
        self._process.join(30)

    def _answer(self, seconds: float) -> Any:
        try:
            fault, value = self._pipe.recv() if self._pipe.poll(seconds) else (f"no answer in {seconds} s", None)
        except (EOFError, OSError):
            fault = "its process died"
        if fault:
            hint = " Two engines share the GPU, so try --layers." if "memory" in fault.lower() else ""
            raise EngineError(f"{self._name} failed: {fault}. Its log is {self._log}.{hint}")
        return value


def _serve(pipe: Connection, module: str, setup: Setup, plugin: bool, log: Path) -> None:
    os.setpgrp()
    follow_parent(with_group=True)
    os.environ.update(LOOPBACK_ONLY, DISPATCH_ENABLE=str(int(plugin)))
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        engine = import_module(module).start(setup)
        pipe.send((None, engine.version))
        while True:
            method, arguments = pipe.recv()
            pipe.send((None, getattr(engine, method)(*arguments)))
    except EOFError:
        pass
    except Exception as error:  # an engine may fail in any way
        traceback.print_exc()
        pipe.send((f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}", None))
