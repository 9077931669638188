"""Reading and writing MAX's `TuningConfigSM90` lists."""

from .reader import MAX_BYTES, is_mojo, read_mojo
from .writer import max_can_express, write_mojo

__all__ = ["MAX_BYTES", "is_mojo", "max_can_express", "read_mojo", "write_mojo"]
