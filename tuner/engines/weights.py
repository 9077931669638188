"""Seeded random weights. An engine's own dummy weights are near zero, which flatters kernels that power limits."""

import zlib

import torch

_SIZE = 0.02
_FP8_SIZE = 100.0
_ELEMENTS_AT_ONCE = 1 << 26


@torch.no_grad()
def fill_randomly(model: torch.nn.Module) -> None:
    """In place, so captured graphs stay good. Each parameter's values follow from its name."""
    for name, parameter in model.named_parameters():
        data, generator = parameter.data, torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
        if not data.is_floating_point() or not data.numel():
            continue
        if "scale" in name:
            if "weight" in name and data.dtype == torch.float32:
                data.uniform_(0.5, 1.5, generator=generator).mul_(_SIZE / _FP8_SIZE)
            elif "input" in name:
                data.fill_(0.05)
        elif data.dim() < 2:
            data.fill_("norm" in name and "bias" not in name)
        else:
            size = _FP8_SIZE if data.element_size() == 1 else _SIZE
            for piece in data.split(max(1, _ELEMENTS_AT_ONCE // data[0].numel())):
                values = torch.randn(piece.shape, generator=generator, device=piece.device)
                piece.copy_(values.clamp_(-4, 4).mul_(size))
