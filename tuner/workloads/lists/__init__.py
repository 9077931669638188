"""Workloads from the shape lists and logs of other tools, and from our own misses."""

from .reading import from_file, from_files, from_misses

__all__ = ["from_file", "from_files", "from_misses"]
