"""`dispatch.mx`: quantising weights to MXFP8 and MXFP4. `formats/mx/quantize.py` describes their layout."""

from .formats.mx.quantize import dequantize, dequantize_reference, quantize

__all__ = ["dequantize", "dequantize_reference", "quantize"]
