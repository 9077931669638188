"""Names and limits of cards."""

import re
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from .errors import InputError
from .ops import Problem

_Limit = Annotated[int, Field(strict=True, gt=0, lt=2**40)]


class DeviceLimits(BaseModel):
    """What legality and the search need to know of a card."""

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
        """The roofline: no kernel does the problem much faster."""
        rate = self.half_flops_per_us * (2 if problem.op.is_fp8 else 1)
        return max(problem.traffic_bytes / self.bytes_per_us, problem.flops / rate)


def _limits(arch: int, sm_count: int, shared_kb: int, l2_mb: int) -> DeviceLimits:
    return DeviceLimits(arch=arch, sm_count=sm_count, shared_bytes=shared_kb << 10, l2_bytes=l2_mb << 20)


DEFAULT_DEVICE = "h100-sxm"
"""What a command means when it names no device and finds no card."""

KNOWN_LIMITS = {
    "h100-sxm": _limits(90, 132, 227, 50),
    "h100-pcie": _limits(90, 114, 227, 50),
    "h100-nvl": _limits(90, 132, 227, 60),
    "h200": _limits(90, 132, 227, 60),
    "l40s": _limits(89, 142, 99, 96),
}
"""Stand-ins for the driver's answer, for when the card is absent."""

KNOWN_PEAKS = {
    "h100-sxm": Peaks(3.1e6, 800e6),  # sustained rates
    "h200": Peaks(4.3e6, 800e6),  # sustained rates
    "h100-pcie": Peaks(2.0e6, 756e6),  # data sheet, as are those below
    "h100-nvl": Peaks(3.9e6, 835e6),
    "l40s": Peaks(0.864e6, 362e6),
}

_ALIASES = {"h100": "h100-sxm", "h100-80gb-hbm3": "h100-sxm", "h100-sxm5": "h100-sxm", "h100-sxm5-80gb": "h100-sxm"}
_MAX_SLUG = 64


def device_slug(name: str) -> str:
    """The slug for a card's name as the driver gives it, for an alias, or for a slug.

    A MIG slice keeps its profile in the slug, since it has fewer SMs than the whole card.
    """
    slug = "-".join(word for word in re.findall(r"[a-z0-9]+", name.lower()) if word != "nvidia")
    if not slug or len(slug) > _MAX_SLUG or re.search(r"\.\.|[/\\]", name):
        raise InputError(f"{name[:80]!r} is not a device name; known devices are {', '.join(KNOWN_LIMITS)}")
    return _ALIASES.get(slug, slug)


def known_limits(device: str) -> DeviceLimits:
    """The limits of a card that need not be present."""
    if (limits := KNOWN_LIMITS.get(device_slug(device))) is None:
        raise InputError(f"the limits of {device} are not known; choose from {', '.join(KNOWN_LIMITS)}")
    return limits
