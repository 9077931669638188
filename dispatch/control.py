"""The public calls that launch nothing, under their first module name."""

from .runtime.control import configure, lookup, reload, reset_stats, stats

__all__ = ["configure", "lookup", "reload", "reset_stats", "stats"]
