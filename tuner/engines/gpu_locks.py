"""File locks that let several bench commands share one GPU: they start in parallel, and each is timed alone."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tuning_tables.files import cache_dir


@contextmanager
def gpu_turn(*, all_memory: bool = False) -> Iterator[Callable[[], None]]:
    """Wait until engines may start. Yield a function that waits until no other command is starting or timing any.

    With `all_memory`, it first waits until other commands have ended, and keeps new ones from starting.
    """
    cache_dir().mkdir(parents=True, exist_ok=True)
    with (cache_dir() / ".engines-memory.lock").open("a") as memory, (cache_dir() / ".engines.lock").open("a") as turn:
        fcntl.flock(memory, fcntl.LOCK_EX if all_memory else fcntl.LOCK_SH)
        fcntl.flock(turn, fcntl.LOCK_SH)
        yield lambda: fcntl.flock(turn, fcntl.LOCK_EX)
