"""The config that leaves a problem to torch."""

from ..ops import TUNABLE_OPS
from .base import Config


class TorchConfig(Config):
    """Torch's own call won the race, or nothing beat it by more than the noise."""

    backend = "torch"
    ops = TUNABLE_OPS
