"""The `triton` backend, for GPUs with no TMA or `wgmma`: Ampere and Ada. It also runs on Hopper."""

from .backend import TritonBackend

BACKEND = TritonBackend()
