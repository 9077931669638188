"""The versions that a measurement depends on. A row records them, and is stale once they change."""

import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from tuning_tables import GemmDispatchError

from ..cuda import driver
from . import BACKEND_NAMES, get_backend


def driver_version() -> str | None:
    """Return the NVIDIA kernel module's version, or else the CUDA version of a started driver, or None."""
    with suppress(OSError):
        if found := re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", Path("/proc/driver/nvidia/version").read_text()):
            return found[0]
    with suppress(GemmDispatchError):
        level = driver.checked(driver.api().cuDriverGetVersion()) if driver.is_started() else 0
        return f"CUDA {level // 1000}.{level % 1000 // 10}" if level else None
    return None


def current_versions() -> dict[str, str]:
    """Return the versions of the driver, torch and the backends, leaving out any that cannot be loaded here."""
    versions = {"torch": version("torch").partition("+")[0]}
    if release := driver_version():
        versions["driver"] = release
    for name in BACKEND_NAMES:
        with suppress(GemmDispatchError):
            versions |= get_backend(name).versions()
    return versions
