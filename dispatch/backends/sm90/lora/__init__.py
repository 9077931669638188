"""The Hopper kernels for LoRA ops: a shrink kernel, and beside it the GEMM with an epilogue that adds the adapters."""

from .kernels import LoraKernels

KERNELS = LoraKernels()
