"""The config that leaves a problem to torch, or to the op's fallback."""

from ..ops import TUNABLE_OPS
from .base import Config


class TorchConfig(Config):
    """The config of a row whose baseline won the race, or lost by no more than the noise."""

    backend = "torch"
    ops = TUNABLE_OPS
