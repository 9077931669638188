"""Seeded random adapters for an engine's LoRA layers, in PEFT's format."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tuning_tables.families import Adapters
from tuning_tables.files import write_atomically

from ..workloads.peft import CONFIG
from .base import Setup

Shapes = Mapping[str, Sequence[int]]

SGLANG_TARGETS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "o_proj": ("o_proj",),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "down_proj": ("down_proj",),
}
_SIZE = 0.01


def adapted_shapes(model: Any) -> dict[str, tuple[int, int]]:
    """Return N and K over all ranks for each LoRA layer of a vLLM model, by a checkpoint's names for the parts."""
    shapes: dict[str, tuple[int, int]] = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_a_stacked") and hasattr(layer, "output_slices"):
            (parent, _, own), base = name.rpartition("."), layer.base_layer
            parts = model.packed_modules_mapping.get(own, [own])
            widths = base.output_sizes if len(parts) > 1 else [base.output_size]
            shapes |= {f"{parent}.{part}": (n, base.input_size) for part, n in zip(parts, widths, strict=True)}
    return shapes


def sglang_adapted_shapes(model: Any) -> dict[str, tuple[int, int]]:
    """Return N and K over all ranks for each LoRA layer of an SGLang model, by a checkpoint's names for the parts."""
    shapes: dict[str, tuple[int, int]] = {}
    for name, layer in model.named_modules():
        parent, _, own = name.rpartition(".")
        if (parts := SGLANG_TARGETS.get(own)) and (base := getattr(layer, "base_layer", None)):
            widths = base.output_sizes if len(parts) > 1 else [base.output_size]
            if own == "qkv_proj":  # `output_sizes` count each copy of a replicated head
                widths = [widths[0], *[base.total_num_kv_heads * base.head_size] * 2]
            shapes |= {f"{parent}.{part}": (n, base.input_size) for part, n in zip(parts, widths, strict=True)}
    return shapes


def adapter_folders(setup: Setup, shapes: Callable[[], Shapes], scratch: Path) -> dict[str, Path]:
    """Return each adapter's folder, by its name: the user's in turn, or else random ones written under `scratch`."""
    (loras, rank, _), given = setup.adapters or Adapters(0, 0), setup.adapter_folders
    if given or not loras:
        return {f"adapter-{at}": given[at % len(given)] for at in range(loras)}
    found = shapes()
    return {f"adapter-{at}": write_adapter(scratch / str(at), found, rank, at) for at in range(loras)}


def write_adapter(folder: Path, shapes: Shapes, rank: int, seed: int) -> Path:
    from safetensors.torch import save

    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (n, k) in shapes.items():
        for side, shape in (("A", (rank, k)), ("B", (n, rank))):
            # `normal_` uses one thread. A cast would use them all, and stall on cores that the engines keep busy.
            values = torch.empty(shape, dtype=torch.bfloat16).normal_(0, _SIZE, generator=generator)
            tensors[f"base_model.model.{name}.lora_{side}.weight"] = values
    targets = sorted({name.rpartition(".")[2] for name in shapes})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    write_atomically(folder / "adapter_model.safetensors", save(tensors), durable=False)
    write_atomically(folder / CONFIG, json.dumps(config).encode(), durable=False)
    return folder
