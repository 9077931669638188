"""The public records, under the module name that pickles know them by."""

from .telemetry.records import RowUse, Stats

__all__ = ["RowUse", "Stats"]
