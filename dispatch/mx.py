"""Weights in the OCP Microscaling formats. `dispatch/quantize/mx.py` describes their layout."""

from .formats.mx.quantize import dequantize, dequantize_reference, quantize

__all__ = ["dequantize", "dequantize_reference", "quantize"]
