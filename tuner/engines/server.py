"""An engine's HTTP server in a process group of its own. `vllm_server` and `sglang_server` give each engine's API."""

import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import httpx

from tuning_tables.files import naming

from .agreement import Scored
from .base import LOOPBACK_ONLY, SIDES, EngineError, Prompts, Setup
from .traffic import Request

ANSWER_SECONDS = 600
"""An engine may compile a kernel for minutes when a request first needs it."""
_CLOSING_SECONDS = 3
_PORTS = range(10000, 20000)
"""A server binds its port minutes after it is chosen. These are below the ports that Linux hands out meanwhile."""
_DIE_WITH_PARENT = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-'
"""A shell script that runs its arguments, and kills its process group when standard input closes."""


class Server(ABC):
    """A running HTTP server of one engine, on loopback."""

    engine: ClassVar[str]
    route: ClassVar[str]
    """The path that takes generation requests."""
    closing_events: ClassVar[int] = 0
    """How many events follow the last token of a stream, apart from [DONE]."""

    def __init__(self, setup: Setup, side: str, logs: Path, kv_tokens: int | None = None) -> None:
        """Start the server. With `kv_tokens` its KV cache has that size, and otherwise it may take the whole GPU."""
        self.setup, self.side, self.log = setup, side, logs / f"{side}.log"
        self.shares_gpu = kv_tokens is not None
        self.adapters: list[str] = []
        self._scratch = tempfile.TemporaryDirectory()
        self.scratch = Path(self._scratch.name)
        host, port = "127.0.0.1", _free_port()
        self.url = f"http://{host}:{port}"
        self._http = httpx.Client(
            base_url=self.url, timeout=ANSWER_SECONDS, trust_env=False, limits=httpx.Limits(keepalive_expiry=1)
        )
        command = [sys.executable, "-m", *self.arguments(kv_tokens), "--host", host, "--port", str(port)]
        environment = self.environment() | LOOPBACK_ONLY | {"DISPATCH_ENABLE": SIDES[side].switch}
        with naming(self.log):
            self.log.write_text(f"DISPATCH_ENABLE={SIDES[side].switch} {shlex.join(command)}\n")
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", _DIE_WITH_PARENT, "sh", *command],
                env=environment | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @abstractmethod
    def arguments(self, kv_tokens: int | None) -> list[str]:
        """Return the module that starts the server, and its arguments other than the address."""

    @abstractmethod
    def environment(self) -> dict[str, str]: ...

    @abstractmethod
    def stream_body(self, request: Request, number: int) -> dict[str, Any]:
        """Return the JSON of a greedy, streamed request. `number` chooses its adapter."""

    @abstractmethod
    def tokens_sent(self, last_event: dict[str, Any]) -> int | None:
        """Return the length of a reply from its last event, or None if that is an error."""

    @abstractmethod
    def score(self, prompts: Prompts, tokens: int, number: int) -> list[Scored]:
        """Run the prompts as one batch, and return their tokens' log-probabilities. See `agreement.Scorer`."""

    @abstractmethod
    def on_workers(self, task: str, *arguments: Any) -> list[Any]:
        """Run one of `worker_tasks.TASKS` in every worker, and return their results."""

    @abstractmethod
    def load_adapter(self, name: str, folder: Path) -> None: ...

    def load_adapters(self) -> None:
        from .adapters import adapter_folders

        folders = adapter_folders(self.setup, lambda: self.on_workers(f"{self.engine}_adapted_shapes")[0], self.scratch)
        self.adapters = list(folders)
        for name, folder in folders.items():
            self.load_adapter(name, folder)

    def is_ready(self) -> bool:
        """Return whether the server takes requests yet. Raise if it has exited."""
        if self._process.poll() is not None:
            raise self.failure("it did not start")
        with suppress(httpx.HTTPError):
            return self._http.get("/health").is_success
        return False

    def describe(self) -> dict[str, Any]:
        """Return facts about the running server, for the report."""
        return {"torch_reserved_gib": max(self.on_workers("reserved_bytes")) / (1 << 30)}

    def context_length(self) -> int:
        return int(self.ask("/v1/models").json()["data"][0]["max_model_len"])

    def adapter(self, number: int) -> str | None:
        """Return the adapter for a request. Requests take them in turn."""
        return self.adapters[number % len(self.adapters)] if self.adapters else None

    def ask(self, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            response = self._http.get(route) if body is None else self._http.post(route, json=body)
        except httpx.HTTPError as error:
            raise self.failure(f"{type(error).__name__} on {route}: {error}") from None
        if not response.is_success:
            raise self.failure(f"it answered {response.status_code} on {route}: {response.text:.300}")
        return response

    def failure(self, cause: str) -> EngineError:
        """Return the error to raise, with the first error in the server's log if the server has exited."""
        with suppress(subprocess.TimeoutExpired):
            cause += f", and exited with status {self._process.wait(0.5)}"
            if logged := re.search(r"\b\w*(?:Error|error): .{1,300}", self._last_errors()):
                cause += f" ({logged[0].strip()})"
        return EngineError(f"the server {SIDES[self.side].title} failed: {cause}. Its log is {self.log}")

    def close(self) -> None:
        """Give the server a moment to remove its shared memory, and then kill all its processes."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._http.close()
        self._scratch.cleanup()

    def _last_errors(self) -> str:
        """Return the end of the log. A worker's error comes before the errors that it causes in other processes."""
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-200:])


def _free_port() -> int:
    for port in random.sample(_PORTS, len(_PORTS)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise EngineError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free on 127.0.0.1")
