"""The config that leaves a problem to torch."""

from ..devices import DeviceLimits
from ..ops import Op
from .base import Config


class TorchConfig(Config):
    """Torch's own call won the race, or nothing beat it by more than the noise."""

    backend = "torch"

    def illegal_reason(self, op: Op, limits: DeviceLimits, n: int | None, k: int | None) -> str | None:
        return None
