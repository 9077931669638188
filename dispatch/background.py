"""Building kernels on other threads, while torch serves."""

from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

from tuning_tables import Config, DeviceLimits

from .backends import Call, get_backend

_builds: dict[Hashable, Future[Any]] = {}


@cache
def _builder() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(2, "dispatch-build")


def pending_build(config: Config, call: Call, limits: DeviceLimits) -> Future[Any] | None:
    """None if the kernel is built. Otherwise its build, which starts now if it has not. Raises if that failed."""
    backend = get_backend(config.backend)
    key = (config.backend, backend.build_key(config, call, limits))
    if key not in _builds:
        if backend.is_built(config, call, limits):
            return None
        _builds[key] = _builder().submit(backend.build, config, call, limits)
    if not _builds[key].done():
        return _builds[key]
    _builds[key].result()
    return None
