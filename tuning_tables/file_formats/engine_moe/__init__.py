"""The files in which vLLM and SGLang keep the configs of their own MoE kernels."""

from .reader import LayerFinder, is_engine_file, read_engine_file
from .writer import ENGINE_FORMATS, EngineFiles, engine_files

__all__ = ["ENGINE_FORMATS", "EngineFiles", "LayerFinder", "engine_files", "is_engine_file", "read_engine_file"]
