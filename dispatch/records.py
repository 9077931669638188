"""The public records, under the module name that they first had."""

from .telemetry.records import RowUse, Stats

__all__ = ["RowUse", "Stats"]
