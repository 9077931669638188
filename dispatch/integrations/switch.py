"""Whether a plugin acts. Every process of an engine imports this, so it imports nothing heavy."""

import inspect
import logging
import os
from collections.abc import Callable
from typing import Any


def is_enabled() -> bool:
    return os.environ.get("DISPATCH_ENABLE", "").strip().lower() in ("1", "true", "yes", "on")


def require_parameters(function: Callable[..., Any], names: str, *, more: bool = False) -> None:
    """Raise unless an engine's function takes these parameters in this order, and further ones only if `more`."""
    found, expected = list(inspect.signature(function).parameters), names.split()
    if (found[: len(expected)] if more else found) != expected:
        raise TypeError(f"{function.__qualname__} now takes ({', '.join(found)})")


def warn_unfit(log: logging.Logger, error: Exception, part: str = "it") -> None:
    log.warning("gemm-dispatch does not fit this release of the engine, and leaves %s unchanged: %r", part, error)
