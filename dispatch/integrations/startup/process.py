"""Running the tuner in a process group of its own, so that its crash, hang or lack of memory cannot harm the engine."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import torch

from .messages import Event, Request

MODULE = "tuner.startup"
_ENGINES_OWN = ("DISPATCH_ENABLE", "DISPATCH_MISS_FILE", "PROMETHEUS_MULTIPROC_DIR")
"""Variables that would make the tuner's processes act as a part of the engine."""
_CLEAN_UP_SECONDS, _RELEASE_SECONDS, _SLACK_BYTES = 0.5, 10, 32 << 20


def is_installed() -> bool:
    """Return whether this install has the tuner. The light one does not."""
    return bool(find_spec(MODULE.partition(".")[0]) and find_spec(MODULE))


def run_tuner(request: Request, variables: Mapping[str, str], log: Path) -> Generator[Event, None, None]:
    """Yield the tuner's events until it ends or its deadline passes. If it dies, the last event says so.

    `variables` are added to its environment, and its own output goes to `log`. When the iterator is closed, all of its
    processes are gone and their GPU memory is free again.
    """
    environment = {name: value for name, value in os.environ.items() if name not in _ENGINES_OWN} | dict(variables)
    lines: queue.Queue[bytes | None] = queue.Queue()
    with _memory_returned(request.gpu), log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", MODULE],
            env=environment,
            stdin=subprocess.PIPE,  # the tuner also ends when this closes, so it never outlives the engine
            stdout=subprocess.PIPE,
            stderr=output,
            start_new_session=True,
        )
        try:
            threading.Thread(target=_converse, args=(process, request, lines), daemon=True).start()
            yield from _events(lines, request.deadline, log)
        finally:
            _end(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    """End the tuner's process group. Python's resource tracker outlives the first signal, to remove its semaphores."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        time.sleep(_CLEAN_UP_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_RELEASE_SECONDS)


def _converse(process: "subprocess.Popen[bytes]", request: Request, lines: "queue.Queue[bytes | None]") -> None:
    """Send the request, and queue each line of the answer and then None. Either step may block, so this is a thread."""
    assert process.stdin and process.stdout
    with suppress(OSError), process.stdin, process.stdout:
        process.stdin.write(request.model_dump_json().encode() + b"\n")
        process.stdin.flush()
        for line in process.stdout:
            lines.put(line)
    lines.put(None)


def _events(lines: "queue.Queue[bytes | None]", deadline: float, log: Path) -> Iterable[Event]:
    with suppress(queue.Empty):
        while line := lines.get(timeout=max(0, deadline - time.monotonic())):
            yield (event := Event.model_validate_json(line))
            if event.is_last:
                return
            deadline = event.deadline or deadline
        last_line = (log.read_text(errors="replace").strip().splitlines() or ["it printed nothing"])[-1]
        yield Event(fault=f"the tuner's process died: {last_line:.200}", is_last=True)


@contextmanager
def _memory_returned(gpu: int) -> Iterator[None]:
    """After the block, wait until the GPU has as much free memory as before it.

    The driver frees a killed process's memory a little later. An engine would count that memory as its own.
    """
    before = free_bytes(gpu)
    try:
        yield
    finally:
        deadline = time.monotonic() + _RELEASE_SECONDS
        while free_bytes(gpu) < before - _SLACK_BYTES and time.monotonic() < deadline:
            time.sleep(0.05)


def free_bytes(gpu: int) -> int:
    """Return the GPU's free memory, once this process's kernels have ended and its allocator has returned its cache."""
    torch.cuda.synchronize(gpu)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(gpu)[0]
