"""Config types, one for each backend."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from .base import Config
from .sm90 import RasterOrder, Schedule, Sm90Config
from .torch import TorchConfig

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def _backends_under(base: type[Config]) -> dict[str, type[Config]]:
    found = {base.backend: base} if hasattr(base, "backend") else {}
    return found | {name: kind for child in base.__subclasses__() for name, kind in _backends_under(child).items()}


CONFIG_TYPES = _backends_under(Config)


def config_from_json(stored: Mapping[str, Any]) -> Config:
    """Return the config in a stored form whose backend is known. A bad value raises pydantic's ValidationError."""
    return CONFIG_TYPES[stored["backend"]].model_validate({key: stored[key] for key in stored if key != "backend"})


__all__ = ["CONFIG_TYPES", "Config", "RasterOrder", "Schedule", "Sm90Config", "TorchConfig", "config_from_json"]
