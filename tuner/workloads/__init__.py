"""Workloads: the shapes of a model, or of a list that another tool recorded."""

from .lists.reading import from_file, from_files, from_misses
from .models import from_model

__all__ = ["from_file", "from_files", "from_misses", "from_model"]
