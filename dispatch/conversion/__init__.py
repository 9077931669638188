"""Kernels that change a tensor's format: activations to FP8, and MX weights to 16 bits."""
