"""cuBLASLt's alternative algorithms, run through the very library that torch loaded."""

from .backend import CublasLtBackend

BACKEND = CublasLtBackend()
