"""The kernels. Each folder that has a config type's name is one backend. Torch's own call needs none."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from tuning_tables import Config, DeviceLimits, InputError, Problem
from tuning_tables.configs import CONFIG_TYPES

from .base import SPACE_SIZE, Backend, Candidate, Launch
from .call import Call, ScaleStrides

BACKEND_NAMES = tuple(sorted({module.name for module in pkgutil.iter_modules(__path__)} & CONFIG_TYPES.keys()))


@cache
def get_backend(name: str) -> Backend[Any]:
    """Return the backend of this name, importing it on first use."""
    if name not in BACKEND_NAMES:
        raise InputError(f"unknown backend {name!r}; choose from {', '.join(BACKEND_NAMES)}")
    backend: Backend[Any] = import_module(f"{__name__}.{name}").BACKEND
    return backend


def best_guess(problem: Problem, limits: DeviceLimits) -> Config | None:
    """Return the untuned config with the best estimate, from our own backend for this GPU, or None."""
    backends = map(get_backend, BACKEND_NAMES)
    own = (each for each in backends if each.preferred_on(limits) and not each.space_needs_gpu())
    return next((each.config for backend in own for each in backend.space(problem, limits, 1)), None)


__all__ = ["BACKEND_NAMES", "SPACE_SIZE", "Call", "Candidate", "Launch", "ScaleStrides", "best_guess", "get_backend"]
