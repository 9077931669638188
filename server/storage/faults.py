"""Describing a database failure to clients, and logging it."""

import logging
import sqlite3
import time
from functools import lru_cache

log = logging.getLogger("gemm_dispatch_server")


def report_fault(error: Exception) -> str:
    """Log a failure, at most once a minute, and return its cause for a client, with no address or user in it."""
    cause = getattr(error, "orig", None) or error
    whole = (str(cause).strip() or type(cause).__name__).splitlines()[0]
    _log_once(whole, int(time.monotonic() / 60))
    refused = isinstance(cause, sqlite3.Error) or getattr(cause, "sqlstate", None)
    return f"the database refuses: {whole}" if refused else "the database does not answer"


@lru_cache(100)
def _log_once(cause: str, minute: int) -> None:
    log.error("the database fails, and lookups use the last tables: %s", cause)
