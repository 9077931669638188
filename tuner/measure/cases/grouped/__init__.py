"""Tuning grouped GEMMs. They are searched as MoE layers are."""

from ..moe import TUNING

__all__ = ["TUNING"]
