# TEMPORARY
# ruff: noqa
from .dense.scaled_fallback import adapted_scaled_mm
