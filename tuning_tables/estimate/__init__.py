"""Estimates of the time that the tables would save on a model in an engine. They need no GPU."""

from .model_steps import DEFAULT_MS, MAX_MS, MAX_SHAPES, estimate
from .report import Estimate, Timing
from .rest_of_step import DEFAULT_CONTEXT

__all__ = ["DEFAULT_CONTEXT", "DEFAULT_MS", "MAX_MS", "MAX_SHAPES", "Estimate", "Timing", "estimate"]
