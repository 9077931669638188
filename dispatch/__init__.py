"""GEMM calls that run a tuned kernel from the tables, and fall back to torch where no row covers them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import int4 as int4
    from . import mx as mx
    from . import nn as nn
    from .errors import GemmDispatchError as GemmDispatchError
    from .errors import InputError as InputError
    from .errors import MissError as MissError
    from .nn.patching import PatchReport as PatchReport
    from .nn.patching import patch as patch
    from .ops.dense import int4_linear as int4_linear
    from .ops.dense import linear as linear
    from .ops.dense import matmul as matmul
    from .ops.dense import mx_linear as mx_linear
    from .ops.dense import scaled_mm as scaled_mm
    from .ops.gated import gated_linear as gated_linear
    from .ops.lora import lora_linear as lora_linear
    from .ops.moe import grouped_mm as grouped_mm
    from .ops.moe import moe as moe
    from .runtime.control import configure as configure
    from .runtime.control import lookup as lookup
    from .runtime.control import reload as reload
    from .runtime.control import reset_stats as reset_stats
    from .runtime.control import stats as stats
    from .settings import Settings as Settings
    from .telemetry.records import Stats as Stats
    from .warming import Warmed as Warmed
    from .warming import warmup as warmup

DISPATCH_HIT = 1
DISPATCH_MISS = 0

# Names are imported on first use, so that compiler processes and `tuner lookup` do not wait for torch.
_HOMES = {
    **dict.fromkeys(("int4_linear", "linear", "matmul", "mx_linear", "scaled_mm"), "ops.dense"),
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


def __getattr__(name: str) -> Any:
    if name in ("int4", "mx", "nn"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted(["DISPATCH_HIT", "DISPATCH_MISS", "int4", "mx", "nn", *_HOMES])


if not TYPE_CHECKING:  # type checkers cannot read a computed list, and go by the imports at the top
    __all__ = __dir__()
