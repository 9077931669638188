"""Changing a live engine's weights in place, so that its captured CUDA graphs stay valid.

An engine's own dummy weights are near zero, which flatters kernels that power limits, so seeded ones replace them.
As in a trained model, each layer adds only a little to the residual stream. With equal sizes throughout, a deep FP8
model magnifies one rounding until its likeliest tokens change, and two right kernels would seem to disagree.
"""

import zlib

import torch

from dispatch.formats.int4.marlin import sizes_of

from .integer_weights import IntegerWeight, fill_integer_weight, integer_weights
from .swizzled_weights import SwizzledWeight, swizzled_weights

_SIZE = 0.02
_EMBEDDING_SIZE = 1.0
_FP8_SIZE = 100.0
_ELEMENTS_AT_ONCE = 1 << 24
_DENSE_MLP_WIDTH = 16384


@torch.inference_mode()
def fill_randomly(model: torch.nn.Module) -> None:
    """Give every floating-point parameter, and every packed integer weight, random values that follow from its name."""
    # SGLang's LoRA layers register their base layer's weight as their own.
    kinds = {name: type(getattr(module, "base_layer", module)).__name__ for name, module in model.named_modules()}
    damping = max(1, sum(type(module).__name__ == "RowParallelLinear" for module in model.modules())) ** -0.5
    packed = {id(each.codes): each for module in model.modules() for each in integer_weights(module)}
    of_groups = {id(tensor) for each in packed.values() for tensor in (each.scales, each.zero_points)}
    for name, module in model.named_modules():
        for weight in swizzled_weights(module):
            size = _SIZE * (damping if weight.prefix == "w2_" else 1)
            weight.fill(size, _generator_of(name + weight.prefix, weight.elements.device))
    for name, parameter in model.named_parameters():
        data, generator = parameter.data, _generator_of(name, parameter.device)
        if not (data.is_floating_point() or id(parameter) in packed) or not data.numel() or id(parameter) in of_groups:
            continue
        owner, _, own_name = name.rpartition(".")
        size = _EMBEDDING_SIZE if kinds[owner] == "VocabParallelEmbedding" else _SIZE
        size *= damping if kinds[owner] == "RowParallelLinear" or own_name.startswith("w2_") else 1
        if own_name.startswith("w2_"):  # narrow experts must add as much as a dense MLP, or wrong ones go unseen
            size *= max(1, _DENSE_MLP_WIDTH / _width(getattr(model.get_submodule(owner), "w2_weight", data))) ** 0.5
        if id(parameter) in packed:
            fill_integer_weight(packed[id(parameter)], size, generator)
        elif "scale" in own_name:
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


@torch.inference_mode()
def flip_last_embedding_bits(model: torch.nn.Module) -> None:
    """Move each value of the token embedding to a neighbouring number. A second call undoes it exactly."""
    weights = (each.get_parameter("weight").data for each in model.modules() if _is(each, "VocabParallelEmbedding"))
    for table in {each.data_ptr(): each for each in weights}.values():  # layers may share one
        table.view(torch.uint8)[:, :: table.element_size()].bitwise_xor_(1)


@torch.inference_mode()
def scale_output_projections(model: torch.nn.Module, factor: float) -> None:
    """Plant a wrong scale in every o_proj and down_proj, and in every expert's down_proj."""
    for layer in model.modules():
        own = dict(layer.named_parameters(recurse=False))
        name = "weight" if _is(layer, "RowParallelLinear") else "w2_weight"
        packed: list[IntegerWeight | SwizzledWeight] = [*integer_weights(layer), *swizzled_weights(layer)]
        if packed := [each for each in packed if each.prefix == name.removesuffix("weight")]:
            packed[0].multiply(factor)
        elif found := [each for each in (f"{name}_scale_inv", f"{name}_scale", name) if each in own]:
            own[found[0]].data.mul_(factor)


def _generator_of(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def _width(w2: torch.Tensor) -> int:
    """Return the experts' intermediate size."""
    return sizes_of(w2)[2] if w2.dtype == torch.int32 else w2.shape[-1]


def _is(module: torch.nn.Module, kind: str) -> bool:
    """Return whether a module's class has this name. Both engines use the same names."""
    return type(module).__name__ == kind
