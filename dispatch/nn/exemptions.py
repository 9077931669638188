"""Finding the layers of a model that `patch` must not quantise, and the GEMMs that are not linear layers at all."""

import dis
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache

import torch
from torch.nn import Module

_READ_DIRECTLY = "the output head, or a weight that is tied or read directly"
_HARMLESS = ("device", "shape", "size")
"""The attributes of a weight that a model may read without depending on how it is stored."""


def exempt_layers(model: Module) -> dict[int, str]:
    """Return why each exempt layer must keep its weight unquantised, by the layer's `id`."""
    reasons = {id(layer): _READ_DIRECTLY for layer in (*_heads(model), *_tied(model), *_read_by_parent(model))}
    reasons |= {id(layer): "the model keeps it in fp32" for layer in _kept_in_fp32(model)}
    return reasons | {id(layer): "part of an adapter, or read by one" for layer in _adapters(model)}


def other_gemms(model: Module) -> Iterator[tuple[str, str]]:
    """Yield the name of each module that multiplies by a weight without a `torch.nn.Linear`, and what it is."""
    for name, module in model.named_modules():
        stacked = any(weight.dim() == 3 for weight in module.parameters(recurse=False))
        if stacked and "expert" in f"{name} {type(module).__name__}".lower():
            yield name, "left alone: MoE experts, whose weights are stacked and not in linear layers"
        elif type(module).__name__ == "Conv1D":
            yield name, "left alone: a Conv1D, whose weight is transposed"


def _heads(model: Module) -> Iterator[Module]:
    find = getattr(model, "get_output_embeddings", None)
    if callable(find) and isinstance(head := find(), Module):
        yield from head.modules()


def _tied(model: Module) -> Iterator[Module]:
    owners = Counter(id(tensor) for module in model.modules() for tensor in module.parameters(recurse=False))
    return (each for each in model.modules() if isinstance(each, torch.nn.Linear) and owners[id(each.weight)] > 1)


def _read_by_parent(model: Module) -> Iterator[Module]:
    for parent in model.modules():
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear) and name in _weights_read(type(parent)):  # type: ignore[arg-type]
                yield child


@cache
def _weights_read(kind: type) -> frozenset[str]:
    """Return each NAME for which a class's methods read `.NAME.weight`, apart from the methods that initialise it."""
    found = set()
    for name, method in inspect.getmembers_static(kind, inspect.isfunction):
        if "init" not in name and "reset" not in name and inspect.isfunction(method := inspect.unwrap(method)):
            steps = dis.get_instructions(method)
            read = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
            triples = zip(read, read[1:], read[2:], strict=False)
            found |= {owner for owner, held, use in triples if owner and held == "weight" and use not in _HARMLESS}
    return frozenset(found)


def _kept_in_fp32(model: Module) -> Iterator[Module]:
    """Yield the layers that transformers keeps in fp32, by matching its patterns against each parameter's name."""
    patterns = {
        pattern.replace("*", ".*")
        for module in model.modules()
        for listed in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for pattern in getattr(module, listed, None) or ()
    }
    for name, layer in model.named_modules():
        if any(re.search(pattern, f"{name.removesuffix('.base_layer')}.weight") for pattern in patterns):
            yield layer


def _adapters(model: Module) -> Iterator[Module]:
    """Yield PEFT's adapter layers, and each base layer whose weight they read, as DoRA does and plain LoRA does not."""
    for module in model.modules():
        if hasattr(type(module), "adapter_layer_names"):
            plain_lora = "lora_A" in module._modules and not getattr(module, "lora_variant", None)
            for name, child in module.named_children():
                if name != "base_layer" or not plain_lora:
                    yield from child.modules()
