"""Tuning dense GEMMs, in any weight format."""

from ..tuning import FamilyTuning

TUNING = FamilyTuning()
