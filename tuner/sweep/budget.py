"""A limit on a sweep's time, shared out among its tasks."""

import math
import re
import threading
import time
from collections.abc import Callable

from tuning_tables import InputError

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "90s", "5m" or "1h30m"."""
    cleaned = text.strip().lower().replace(" ", "").replace("min", "m")
    parts = re.findall(r"(\d+(?:\.\d+)?)([smh]?)", cleaned) if len(cleaned) < 40 else []
    seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if "".join(number + unit for number, unit in parts) != cleaned or not seconds:
        raise InputError(f"{text[:40]!r} is not a length of time; write it as 90s, 5m or 1h30m")
    return seconds


class Budget:
    """A sweep's deadline, and each task's share of the time until then."""

    def __init__(self, seconds: float | None, tasks: int, at_once: int, reserved: float = 0, gpus: int = 1) -> None:
        """`seconds` is None for no limit. `at_once` is how many of the `tasks` run concurrently.

        `reserved` is the sum of the seconds that the tasks will pass to `share`.
        """
        self._deadline = time.monotonic() + (seconds or math.inf)
        self._tasks, self._at_once, self._reserved, self._gpus = tasks, at_once, reserved, gpus
        self._lock = threading.Lock()

    @property
    def spent(self) -> bool:
        return time.monotonic() >= self._deadline

    def stop(self) -> None:
        self._deadline = -math.inf

    def share(self, reserved: float = 0) -> Callable[[], bool]:
        """Start a task's share of the time, and return a function that says whether optional work still fits in it.

        A task that has `reserved` seconds for its required work shares only the time that no task has reserved.
        """
        with self._lock:
            start, part = time.monotonic(), min(1, self._at_once / max(1, self._tasks))
            spare = self._deadline - start - (self._reserved / self._gpus if reserved else 0)
            self._tasks, self._reserved = self._tasks - 1, self._reserved - reserved
        until = start + spare * part * 0.7  # the final races come after the optional work
        return lambda: time.monotonic() < min(until, self._deadline)
