"""`dispatch.mx`: quantising weights to MXFP8 and MXFP4, and packing MXFP4 experts for `dispatch.moe`."""

from .formats.mx.quantize import dequantize, dequantize_reference, quantize
from .formats.mx.swizzle import pack_experts, unpack_experts

__all__ = ["dequantize", "dequantize_reference", "pack_experts", "quantize", "unpack_experts"]
