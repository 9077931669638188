"""The `cublaslt` backend: cuBLASLt's alternative algorithms, run through the copy of the library that torch loaded."""

from .backend import CublasLtBackend

BACKEND = CublasLtBackend()
