"""Seeded random weights. An engine's own dummy weights are near zero, which flatters kernels that power limits.

As in a trained model, each layer adds only a little to the residual stream. With equal sizes throughout, a deep FP8
model magnifies one rounding until its likeliest tokens change, and two right kernels would seem to disagree.
"""

import zlib

import torch

_SIZE = 0.02
_EMBEDDING_SIZE = 1.0
_FP8_SIZE = 100.0
_ELEMENTS_AT_ONCE = 1 << 26


@torch.no_grad()
def fill_randomly(model: torch.nn.Module) -> None:
    """In place, so captured graphs stay good. Each parameter's values follow from its name."""
    # SGLang's LoRA layers register their base layer's weight as their own.
    kinds = {name: type(getattr(module, "base_layer", module)).__name__ for name, module in model.named_modules()}
    damping = max(1, sum(type(module).__name__ == "RowParallelLinear" for module in model.modules())) ** -0.5
    for name, parameter in model.named_parameters():
        data, generator = parameter.data, torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
        if not data.is_floating_point() or not data.numel():
            continue
        owner, _, own_name = name.rpartition(".")
        size = _EMBEDDING_SIZE if kinds[owner] == "VocabParallelEmbedding" else _SIZE
        size *= damping if kinds[owner] == "RowParallelLinear" or own_name.startswith("w2_") else 1
        if "scale" in own_name:
            if "weight" in own_name and data.dtype == torch.float32:
                data.uniform_(0.5, 1.5, generator=generator).mul_(size / _FP8_SIZE)
            elif "input" in own_name:
                data.fill_(0.05)
        elif data.dim() < 2:
            data.fill_("norm" in kinds[owner].lower() and own_name != "bias")
        else:
            for piece in data.split(max(1, _ELEMENTS_AT_ONCE // data[0].numel())):
                values = torch.randn(piece.shape, generator=generator, device=piece.device).clamp_(-4, 4)
                piece.copy_(values.mul_(_FP8_SIZE if data.element_size() == 1 else size))
