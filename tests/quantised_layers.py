"""Slices of a trained layer as the real quantisers saved it. `tools/check_quantisers.py --fixture` writes them."""

import hashlib
from functools import partial
from pathlib import Path

import torch

from dispatch import int4

FIXTURE = Path(__file__).resolve().parent / "fixtures" / "quantised_layers.safetensors"
FIXTURE_SCHEMES = {
    "autoawq-q_group_size=64": int4.from_awq,
    "gptqmodel-group_size=32-sym=False-format=gptq_v2": partial(int4.from_gptq, checkpoint_format="gptq_v2"),
    "gptqmodel-group_size=64-sym=False": int4.from_gptq,
    "gptqmodel-group_size=128-sym=True": int4.from_gptq,
    "llmcompressor-group_size=32-symmetric=False": int4.from_compressed_tensors,
    "llmcompressor-strategy=channel-symmetric=True": int4.from_compressed_tensors,
}
"""The schemes in the fixture, each with its reader."""


def under(prefix, tensors):
    """Returns the tensors whose names start with a prefix, by the rest of their names."""
    return {name.removeprefix(f"{prefix}."): each for name, each in tensors.items() if name.startswith(f"{prefix}.")}


def digest(matrix):
    """Returns the SHA-256 of a matrix's values. Adding zero makes both zeros alike."""
    return torch.tensor(list(hashlib.sha256((matrix.float() + 0.0).numpy().tobytes()).digest()), dtype=torch.uint8)
