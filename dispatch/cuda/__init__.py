"""The CUDA driver, NVRTC, the kernel cache and the PTX headers, which every backend shares."""

ALIGNMENT = 16
"""A, W and D must start on a multiple of this many bytes, and so must their rows. Each call checks that."""
