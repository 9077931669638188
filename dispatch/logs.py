"""The dispatcher's logger. Hits and misses are INFO, and faults that it works around are WARNING."""

import logging
from functools import lru_cache

log = logging.getLogger("dispatch")
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("dispatch: %(message)s"))


def show(level: str | None) -> None:
    """Print messages from `level` up on standard error. None leaves the logger to the application."""
    if level:
        log.setLevel(logging.CRITICAL if level == "off" else level.upper())
        if not log.hasHandlers():
            log.addHandler(_handler)


@lru_cache(4096)
def warn_once(message: str) -> None:
    """Log a warning, unless this process has already logged the same text."""
    log.warning("%s", message)
