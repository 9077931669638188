"""Checks of whether a plugin can act. Every process of an engine imports this module, so it imports nothing heavy."""

import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


def is_enabled() -> bool:
    """Return whether DISPATCH_ENABLE turns the plugins on."""
    return _enable_value() in ("1", "true", "yes", "on")


def is_graphs_only() -> bool:
    """Return whether to add vLLM CUDA graphs and do nothing else, which measures the gain of the graphs alone."""
    return _enable_value() == "graphs"


def is_fleet_on(log: logging.Logger) -> bool:
    """Return whether the fleet's switch lets a plugin start. The engine's later processes inherit the answer."""
    if os.environ.get("DISPATCH_TABLES") or os.environ.get("DISPATCH_SWITCH"):
        try:
            from tuning_tables.catalog import is_url

            from ..settings import read_settings
            from ..sources import is_switched_off

            if (settings := read_settings({})).switch or any(map(is_url, settings.tables)):
                os.environ["DISPATCH_SWITCH"] = "off" if is_switched_off(settings) else "on"
                return os.environ["DISPATCH_SWITCH"] == "on"
        except Exception as error:  # the engine must start all the same
            log.warning("gemm-dispatch cannot read the fleet's switch, and takes it to be on: %r", error)
    return True


def _enable_value() -> str:
    return os.environ.get("DISPATCH_ENABLE", "").strip().lower()


def wants_fusion(settings: Any) -> bool:
    """Return whether the user's `Settings` allow fusion."""
    return bool(settings.fusion and not settings.disable and not settings.batch_invariant)


def gpu_skip_reason(capability: Iterable[int] | None) -> str | None:
    """Return why the plugins do not serve a GPU of this compute capability, or None if they do."""
    return None if tuple(capability or ()) in ((8, 9), (9, 0)) else "the GPU is neither Ada nor Hopper"


def require_parameters(function: Callable[..., Any], names: str, *, more: bool = False) -> None:
    """Raise TypeError unless an engine's function takes these parameters in order, and others only if `more`."""
    found, expected = list(inspect.signature(function).parameters), names.split()
    if (found[: len(expected)] if more else found) != expected:
        raise TypeError(f"{function.__qualname__} now takes ({', '.join(found)})")


@contextmanager
def warn_if_incompatible(log: logging.Logger, part: str = "it") -> Iterator[None]:
    """Turn any error in the block into a warning that this release of the engine keeps `part` unchanged."""
    try:
        yield
    except Exception as error:  # another release may differ in any way
        log.warning("gemm-dispatch does not fit this release of the engine, and leaves %s unchanged: %r", part, error)
