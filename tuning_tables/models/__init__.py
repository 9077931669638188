"""From a model's config to the GEMMs that one rank runs, without torch."""

from .config import ModelConfig, parse_config
from .presets import PRESETS, Preset, find_preset
from .serving import Serving, as_called_by, config_workload, parse_engine, preset_workload

__all__ = [
    "PRESETS",
    "ModelConfig",
    "Preset",
    "Serving",
    "as_called_by",
    "config_workload",
    "find_preset",
    "parse_config",
    "parse_engine",
    "preset_workload",
]
