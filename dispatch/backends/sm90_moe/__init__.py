"""Our Hopper kernels for layers of experts and for grouped products."""

from .backend import Sm90MoeBackend

BACKEND = Sm90MoeBackend()
