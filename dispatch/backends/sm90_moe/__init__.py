"""The `sm90_moe` backend: our Hopper kernels for MoE layers and grouped GEMMs."""

from .backend import Sm90MoeBackend

BACKEND = Sm90MoeBackend()
