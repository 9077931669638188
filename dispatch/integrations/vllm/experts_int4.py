"""int4 experts in vLLM's Humming kernel: which of its layers our kernels can read, and making one for the tuner."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from tuning_tables.families.moe import TILED_K_MULTIPLE, TILED_N_MULTIPLE
from tuning_tables.weight_formats import GROUP_SIZES

from ...formats.int4.experts import Int4Experts, pack_experts
from ...formats.int4.nibbles import words_of
from ...formats.int4.packing import LARGEST_CODE, OPS_BY_DTYPE, pack

GROUPED_CLASS = "HummingGroupedExperts"
EXPERTS_CLASSES = ("HummingIndexedExperts", GROUPED_CLASS)
"""vLLM chooses the second with expert parallelism. Both read the same tensors."""
_GEMMS = ("w13", "w2")
_PARAMETERS = ("weight", "weight_scale", "zero_point")
"""What a converted layer calls the fields of `Int4Experts`, after the GEMM's name."""
_SIGN_AND_MAGNITUDE = "float4e0m3"
_SIZES = ("shape_n", "shape_k", "num_experts")
_PROBE_EXPERTS, _PROBE_N, _PROBE_K = 2, 2 * TILED_N_MULTIPLE, 2 * TILED_K_MULTIPLE


def layout_fault(experts: Any, device: torch.device) -> str | None:
    """Return why our kernels cannot read the weights of one of the `EXPERTS_CLASSES`, or None.

    Humming's config of each GEMM decides its layout. So both must be, but for their sizes, those of a small layer that
    vLLM has just converted to the bytes of `pack_experts`.
    """
    given, dtype = experts.quant_config, experts.moe_config.in_dtype
    if not hasattr(given, "w1_humming_config"):
        return "this release of vLLM keeps Humming's weights in another way"
    first, second = given.w1_humming_config, given.w2_humming_config
    if _SIGN_AND_MAGNITUDE in (str(first.b_dtype), str(second.b_dtype)):
        return "no int4 value in one of its weights is -8, so Humming has recoded that as signs and magnitudes"
    if (str(first.b_dtype), first.a_dtype.num_bits) != ("uint4", 16) or dtype not in OPS_BY_DTYPE:
        return f"it runs Humming on {first.b_dtype} weights and {first.a_dtype} activations"
    if (size := first.weight_scale_group_size) not in GROUP_SIZES:
        return f"its int4 groups are {size or 'whole channels'}, and not 32, 64 or 128"
    if any(each.pad_shape_n or each.pad_shape_k for each in (first, second)):
        return f"vLLM pads its weights, as N is not a multiple of {TILED_N_MULTIPLE} or K of {TILED_K_MULTIPLE}"
    if max(given.w1_hadamard_block_size or 1, given.w2_hadamard_block_size or 1) > 1:
        return "its activations have a Hadamard transform"
    if isinstance(usual := _probe(dtype, size, bool(first.has_zero_point), device), str):
        return usual
    names = (each.name for each in fields(usual) if each.name not in _SIZES)
    odd = [name for name in names if any(getattr(each, name) != getattr(usual, name) for each in (first, second))]
    return f"Humming's config for it has an unusual {odd[0]}" if odd else None


def engine_kernel(weights: Sequence[Int4Experts], config: Any) -> Any:
    """Return the `FusedMoEKernel` that vLLM builds for a layer like this, on our own w13 and w2 and with no copy.

    Raises ValueError if Humming does not take the layer.
    """
    oracle, utils = _oracle(), import_module("vllm.model_executor.layers.quantization.utils.humming")
    quant_utils = import_module("vllm.model_executor.layers.quantization.utils.quant_utils")
    has_zero_points, size = weights[0].zero_points is not None, weights[0].group_size
    arguments = _checkpoint_arguments(size, has_zero_points)
    backend, experts_class = oracle.select_wna16_moe_backend(
        config, quant_utils.kInt4Static, arguments, may_have_zp=has_zero_points, may_have_bias=False
    )
    blank = {gemm: _blank_checkpoint(each) for gemm, each in zip(_GEMMS, weights, strict=True)}
    layer = _converted(config, arguments, blank)
    for gemm, ours in zip(_GEMMS, weights, strict=True):
        for name, theirs, tensor in zip(_PARAMETERS, _weights_of(layer, gemm), ours, strict=True):
            if tensor is not None:
                if theirs is None or theirs.shape != tensor.shape:
                    raise RuntimeError(f"Humming's {gemm}_{name} does not have the shape of ours")
                theirs.data = tensor
    return oracle.make_wna16_moe_kernel(utils.get_humming_moe_quant_config(layer), config, experts_class, backend)


@cache
def _probe(dtype: torch.dtype, group_size: int, has_zero_points: bool, device: torch.device) -> Any:
    """Have vLLM convert a random layer. Return Humming's config if its bytes are ours, and else a text that says so."""
    generator, stored, ours = torch.Generator().manual_seed(0), {}, {}
    for gemm, rows, k in zip(_GEMMS, (2 * _PROBE_N, _PROBE_K), (_PROBE_K, _PROBE_N), strict=True):
        codes, zero_points, sizes = (
            torch.randint(LARGEST_CODE + 1, (_PROBE_EXPERTS, rows, width), generator=generator, device="cpu")
            for width in (k, k // group_size, k // group_size)
        )
        scales = (sizes + 1).to(dtype)
        parts = (codes, scales, *[zero_points] * has_zero_points)
        ours[gemm] = pack_experts([pack(*each) for each in zip(*parts, strict=True)])
        words = (words_of(codes), scales, words_of(zero_points.mT).mT.contiguous())
        stored[gemm] = [each.to(device) for each in words[: len(parts)]]
    sized = {"num_local_experts": _PROBE_EXPERTS, "intermediate_size_per_partition": _PROBE_N, "hidden_dim": _PROBE_K}
    config = SimpleNamespace(has_bias=False, activation=MoEActivation.SILU, in_dtype=dtype, **sized)
    try:
        layer = _converted(config, _checkpoint_arguments(group_size, has_zero_points), stored)
    except Exception as error:  # another project's code may fail in any way
        return f"Humming's layout could not be checked: {error!r:.200}"
    pairs = (pair for gemm in _GEMMS for pair in zip(_weights_of(layer, gemm), ours[gemm], strict=True))
    if all(mine is None or (theirs is not None and torch.equal(theirs.cpu(), mine)) for theirs, mine in pairs):
        return layer.humming_configs["w13"]
    return "this release of Humming packs its weights in another way"


def _checkpoint_arguments(group_size: int, has_zero_points: bool) -> Any:
    """Return the quantisation config of a compressed-tensors checkpoint. AWQ and GPTQ end in the same layout."""
    arguments = import_module("compressed_tensors.quantization").QuantizationArgs
    return arguments(num_bits=4, type="int", strategy="group", group_size=group_size, symmetric=not has_zero_points)


def _blank_checkpoint(weights: Int4Experts) -> list[Tensor]:
    """Return zeros in the shapes that a compressed-tensors checkpoint has. Humming does not recode such codes."""
    (count, rows, k), groups = weights.sizes, weights.scales.shape[1]
    stored = [weights.codes.new_zeros(count, rows, k // 8), weights.scales.new_zeros(count, rows, groups)]
    return stored if weights.zero_points is None else [*stored, weights.codes.new_zeros(count, rows // 8, groups)]


def _converted(config: Any, arguments: Any, stored: Mapping[str, Sequence[Tensor]]) -> Any:
    """Return a layer that vLLM has converted for Humming, from each GEMM's tensors in a checkpoint."""
    layer: Any = torch.nn.Module()
    layer.moe_config, layer.params_dtype, layer.layer_name = config, config.in_dtype, "experts"
    for gemm, tensors in stored.items():
        for name, tensor in zip(("weight_packed", "weight_scale", "weight_zero_point"), tensors, strict=False):
            layer.register_parameter(f"{gemm}_{name}", torch.nn.Parameter(tensor, requires_grad=False))
    (w13, w13_scale, *_), (w2, w2_scale, *_), oracle = *stored.values(), _oracle()
    backend = oracle.WNA16MoEBackend.HUMMING
    oracle.convert_to_wna16_moe_kernel_format(backend, layer, arguments, w13, w2, w13_scale, w2_scale)
    return layer


def _weights_of(layer: Any, gemm: str) -> list[Tensor | None]:
    return [getattr(layer, f"{gemm}_{name}", None) for name in _PARAMETERS]


def _oracle() -> Any:
    return import_module("vllm.model_executor.layers.fused_moe.oracle.int_wna16")
