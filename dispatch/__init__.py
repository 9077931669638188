"""GEMM calls that run a tuned kernel from the tables, and fall back to torch where no row covers them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import mx, nn
    from .errors import GemmDispatchError, InputError, MissError
    from .nn.patching import PatchReport, patch
    from .ops.dense import linear, matmul, mx_linear, scaled_mm
    from .ops.gated import gated_linear
    from .ops.lora import lora_linear
    from .ops.moe import grouped_mm, moe
    from .runtime.control import configure, lookup, reload, reset_stats, stats
    from .settings import Settings
    from .telemetry.records import Stats
    from .warming import Warmed, warmup

DISPATCH_HIT = 1
DISPATCH_MISS = 0

# Names are imported on first use, so that compiler processes and `tuner lookup` do not wait for torch.
_HOMES = {
    **dict.fromkeys(("linear", "matmul", "mx_linear", "scaled_mm"), "ops.dense"),
    "gated_linear": "ops.gated",
    "lora_linear": "ops.lora",
    **dict.fromkeys(("grouped_mm", "moe"), "ops.moe"),
    **dict.fromkeys(("configure", "lookup", "reload", "reset_stats", "stats"), "runtime.control"),
    **dict.fromkeys(("GemmDispatchError", "InputError", "MissError"), "errors"),
    **dict.fromkeys(("PatchReport", "patch"), "nn.patching"),
    **dict.fromkeys(("Warmed", "warmup"), "warming"),
    "Settings": "settings",
    "Stats": "telemetry.records",
}

__all__ = [
    "DISPATCH_HIT",
    "DISPATCH_MISS",
    "GemmDispatchError",
    "InputError",
    "MissError",
    "PatchReport",
    "Settings",
    "Stats",
    "Warmed",
    "configure",
    "gated_linear",
    "grouped_mm",
    "linear",
    "lookup",
    "lora_linear",
    "matmul",
    "moe",
    "mx",
    "mx_linear",
    "nn",
    "patch",
    "reload",
    "reset_stats",
    "scaled_mm",
    "stats",
    "warmup",
]


def __getattr__(name: str) -> Any:
    if name in ("mx", "nn"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
