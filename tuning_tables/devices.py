"""The names, limits and rooflines of GPUs."""

import re
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from .errors import InputError
from .ops import Problem

_Limit = Annotated[int, Field(strict=True, gt=0, lt=2**40)]


class DeviceLimits(BaseModel):
    """The properties of a GPU that config legality and the search depend on."""

    model_config = ConfigDict(frozen=True, extra="allow")

    arch: _Limit
    """Compute capability as one number: 90 for Hopper, 89 for Ada."""
    sm_count: _Limit
    shared_bytes: _Limit
    """The most shared memory that one block can have."""
    l2_bytes: _Limit


class Peaks(NamedTuple):
    """The two ceilings of a roofline. FP8 runs at twice the 16-bit rate."""

    bytes_per_us: float
    half_flops_per_us: float

    def floor_us(self, problem: Problem) -> float:
        """Return a problem's roofline time in µs. No kernel runs it much faster."""
        rate = self.half_flops_per_us * (2 if problem.op.is_fp8 else 1)
        return max(problem.traffic_bytes / self.bytes_per_us, problem.flops / rate)


def _limits(arch: int, sm_count: int, shared_kb: int, l2_mb: int) -> DeviceLimits:
    return DeviceLimits(arch=arch, sm_count=sm_count, shared_bytes=shared_kb << 10, l2_bytes=l2_mb << 20)


DEFAULT_DEVICE = "h100-sxm"
"""The device of a command that names none and finds no GPU."""


class _Known(NamedTuple):
    limits: DeviceLimits
    peaks: Peaks
    nearest: str
    """The device whose rows it borrows first."""


_ADA = _limits(89, 142, 99, 96)
# The first two have sustained rates, and the others those of their data sheets.
_KNOWN = {
    "h100-sxm": _Known(_limits(90, 132, 227, 50), Peaks(3.1e6, 800e6), "h800"),
    "h200": _Known(_limits(90, 132, 227, 60), Peaks(4.3e6, 800e6), "h200-nvl"),
    "h100-pcie": _Known(_limits(90, 114, 227, 50), Peaks(2.0e6, 756e6), "h100-sxm"),
    "h100-nvl": _Known(_limits(90, 132, 227, 60), Peaks(3.9e6, 835e6), "h100-sxm"),
    "h200-nvl": _Known(_limits(90, 132, 227, 60), Peaks(4.8e6, 835e6), "h200"),
    "h800": _Known(_limits(90, 132, 227, 50), Peaks(3.35e6, 989e6), "h100-sxm"),
    "h800-pcie": _Known(_limits(90, 114, 227, 50), Peaks(2.0e6, 756e6), "h100-sxm"),
    "h20": _Known(_limits(90, 78, 227, 60), Peaks(4.0e6, 148e6), "h20-3e"),
    "h20-3e": _Known(_limits(90, 78, 227, 60), Peaks(4.8e6, 148e6), "h20"),
    "gh200-480gb": _Known(_limits(90, 132, 227, 60), Peaks(4.0e6, 989e6), "h200"),
    "gh200-144g-hbm3e": _Known(_limits(90, 132, 227, 60), Peaks(4.9e6, 989e6), "h200"),
    "l40s": _Known(_ADA, Peaks(0.864e6, 362e6), "rtx-6000-ada-generation"),
    "l40": _Known(_ADA, Peaks(0.864e6, 181e6), "l40s"),
    "rtx-6000-ada-generation": _Known(_ADA, Peaks(0.96e6, 364e6), "l40s"),
    "l20": _Known(_limits(89, 92, 99, 96), Peaks(0.864e6, 119.5e6), "l40s"),
    "l4": _Known(_limits(89, 58, 99, 48), Peaks(0.3e6, 121e6), "l40s"),
    "geforce-rtx-4090": _Known(_limits(89, 128, 99, 72), Peaks(1.008e6, 165e6), "l40s"),
}

KNOWN_LIMITS = {slug: known.limits for slug, known in _KNOWN.items()}
"""Each known device's limits, used in place of the driver's when the GPU is absent."""
KNOWN_PEAKS = {slug: known.peaks for slug, known in _KNOWN.items()}

_ALIASES = {
    **dict.fromkeys(("h100", "h100-80gb-hbm3", "h100-sxm5", "h100-sxm5-80gb"), "h100-sxm"),
    "gh200": "gh200-480gb",
    "rtx-4090": "geforce-rtx-4090",
    "rtx-6000-ada": "rtx-6000-ada-generation",
}
_MAX_SLUG = 64
_LEAST_SM_SHARE = 0.85


def device_slug(name: str) -> str:
    """Return the slug for a GPU's name as the driver gives it, for an alias, or for a slug.

    A MIG slice keeps its profile in the slug, since it has fewer SMs than the whole GPU.
    """
    slug = "-".join(word for word in re.findall(r"[a-z0-9]+", name.lower()) if word != "nvidia")
    if not slug or len(slug) > _MAX_SLUG or re.search(r"\.\.|[/\\]", name):
        raise InputError(f"{name[:80]!r} is not a device name; known devices are {', '.join(KNOWN_LIMITS)}")
    return _ALIASES.get(slug, slug)


def gpu_slug(name: str, sm_count: int) -> str:
    """Return the slug of a GPU that is present. Part of a known GPU, as under an MPS limit, gets its own slug."""
    slug = device_slug(name)
    return f"{slug}-{sm_count}sm" if slug in _KNOWN and sm_count < KNOWN_LIMITS[slug].sm_count else slug


def nearest_device(device: str) -> str:
    """Return the device whose rows this one borrows first."""
    return _KNOWN[device].nearest if device in _KNOWN else DEFAULT_DEVICE


def have_like_sm_counts(one: DeviceLimits, other: DeviceLimits) -> bool:
    """Return whether two GPUs have similar enough SM counts to share rows, whose tiles are chosen to fill the SMs."""
    return min(one.sm_count, other.sm_count) >= _LEAST_SM_SHARE * max(one.sm_count, other.sm_count)


def known_limits(device: str) -> DeviceLimits:
    """Return the limits of a known GPU, which need not be present."""
    if (limits := KNOWN_LIMITS.get(device_slug(device))) is None:
        raise InputError(f"the limits of {device} are not known; choose from {', '.join(KNOWN_LIMITS)}")
    return limits


def shared_memory_fault(needed: int, limit: int) -> str | None:
    """Return why a kernel that needs this many bytes of shared memory cannot run, or None if it fits."""
    return f"it needs {needed} bytes of shared memory, and the GPU has {limit}" if needed > limit else None
