"""Workloads: the shapes of a model, or of a list that another tool recorded."""

from .lists import from_file, from_files, from_misses
from .models import from_model
from .presets import PRESETS
from .workload import Shape, Workload, tunable, weights_only

__all__ = [
    "PRESETS",
    "Shape",
    "Workload",
    "from_file",
    "from_files",
    "from_misses",
    "from_model",
    "tunable",
    "weights_only",
]
