"""Workloads: the shapes of a model, or of a list that another tool recorded."""

from tuning_tables.models.presets import PRESETS
from tuning_tables.workload import Shape, Workload, tunable, weights_only

from .lists import from_file, from_files, from_misses
from .models import from_model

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
