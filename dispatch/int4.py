"""`dispatch.int4`: making the weights that `int4_linear` and `moe` take. `formats/int4/` describes their layouts."""

from .formats.int4.checkpoints import from_awq, from_compressed_tensors, from_gptq
from .formats.int4.experts import pack_experts, unpack_experts
from .formats.int4.packing import Int4Weight, concatenate, pack, to_marlin, unpack
from .formats.int4.quantize import dequantize, dequantize_reference, quantize

__all__ = [
    "Int4Weight",
    "concatenate",
    "dequantize",
    "dequantize_reference",
    "from_awq",
    "from_compressed_tensors",
    "from_gptq",
    "pack",
    "pack_experts",
    "quantize",
    "to_marlin",
    "unpack",
    "unpack_experts",
]
