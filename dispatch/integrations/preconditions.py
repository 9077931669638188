"""Whether a plugin acts. Every process of an engine imports this, so it imports nothing heavy."""

import inspect
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any


def is_enabled() -> bool:
    return _switch() in ("1", "true", "yes", "on")


def is_graphs_only() -> bool:
    """Whether to widen vLLM's CUDA graphs and do nothing else, which shows how much of the gain is theirs."""
    return _switch() == "graphs"


def _switch() -> str:
    return os.environ.get("DISPATCH_ENABLE", "").strip().lower()


def gpu_objection(capability: Iterable[int] | None) -> str | None:
    """Why a GPU of this compute capability is not served, or None."""
    return None if tuple(capability or ()) in ((8, 9), (9, 0)) else "the GPU is neither Ada nor Hopper"


def require_parameters(function: Callable[..., Any], names: str, *, more: bool = False) -> None:
    """Raise unless an engine's function takes these parameters in this order, and further ones only if `more`."""
    found, expected = list(inspect.signature(function).parameters), names.split()
    if (found[: len(expected)] if more else found) != expected:
        raise TypeError(f"{function.__qualname__} now takes ({', '.join(found)})")


def warn_unfit(log: logging.Logger, error: Exception, part: str = "it") -> None:
    log.warning("gemm-dispatch does not fit this release of the engine, and leaves %s unchanged: %r", part, error)
