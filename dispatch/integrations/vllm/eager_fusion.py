"""Fusion for models that vLLM does not compile: with breakable CUDA graphs, `-O0` or `--enforce-eager`.

It replaces the modules' `forward`. No module knows what reads a norm's result, so a norm also quantizes only where the
model's own code fuses the two.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.nn import Module
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym

from ...backends.engine_moe.engine import replaced
from ...backends.quantization import ScaleMode
from .. import coverage
from ..fusion import mlp, module_forwards
from ..layer_plans import Patch, ServedLayers
from ..preconditions import require_parameters
from ..worker import WORKER, modules_of
from .bound_linear import BoundLinear, bind_linears

_NORM_METHODS = ("forward_cuda", "forward_native")


def applies(config: Any) -> bool:
    """Return whether vLLM runs the model's Python as it is written."""
    return bool(config.compilation_config.mode == CompilationMode.NONE)


def plan_patches(models: Sequence[Module], served: ServedLayers, config: Any, fuses: bool) -> list[Patch]:
    """Return the patches for the models' modules. This changes nothing, and raises if the release is incompatible.

    Without `fuses`, the patches only bind the served layers, which saves host time and changes no result.
    """
    linears = bind_linears(served, fuses)
    patches: list[Patch] = [linear.attach for linear in linears.values()]
    if not fuses:
        return patches
    require_parameters(RMSNorm.forward_native, "self x residual")
    patches += _patch_norms(models, module_forwards.norm_widths(served))
    gates = list(module_forwards.find_gates(models, served, SiluAndMul, GeluAndMul))
    patches += _patch_mlps(gates, {layer: linear for layer, linear in linears.items() if linear.takes_own_shard})
    has_graphs = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    if has_graphs and not config.lora_config and WORKER.is_single_rank:
        patches += _accept_quantized_inputs(linears)
    return [*patches, partial(coverage.warm_up_gated, served, [activation for _, _, activation in gates])]


def _patch_norms(models: Sequence[Module], widths: set[int]) -> Iterator[Patch]:
    """Yield a patch for each plain RMS norm of these widths. A subclass keeps its `forward`, which then calls ours."""
    for norm in modules_of(models, RMSNorm):
        is_usual = all(getattr(type(norm), name) is getattr(RMSNorm, name) for name in _NORM_METHODS)
        has_weight = norm._parameters.get("weight") is not None and getattr(norm, "pass_weight", True)
        if is_usual and has_weight and norm.variance_size_override is None and norm.hidden_size in widths:
            yield partial(setattr, norm, "_forward_method", module_forwards.norm_forward(norm, norm._forward_method))


def _patch_mlps(gates: Sequence[tuple[Module, Any, str]], linears: Mapping[Any, BoundLinear]) -> Iterator[Patch]:
    """Yield a patch for each gated activation, and one for each MLP that we can fuse whole.

    An activation module keeps its class. So in any other MLP, vLLM's model code still fuses it with quantization.
    """
    for parent, gate, activation in gates:
        yield partial(setattr, gate, "_forward_method", module_forwards.gate_forward(activation, gate._forward_method))
        with ExitStack() as probe:
            for layer in linears.keys() & parent.children():  # keeps vLLM's fusion from bypassing the probe's stubs
                probe.enter_context(replaced(layer, requires_unquantized_input=True))
            forward = mlp.fused_forward(parent, gate, activation, linears)
        if forward:
            yield partial(setattr, parent, "forward", forward)


def _accept_quantized_inputs(linears: Mapping[Any, BoundLinear]) -> Iterator[Patch]:
    """Yield patches that let the model's fused kernels quantize for block FP8 layers, as they do for CUTLASS's.

    That saves a launch after each Gemma-style norm, which our kernel cannot do. Those kernels are in Triton, whose
    launch costs the host more than the two that it replaces, so this is only for models in CUDA graphs. With several
    ranks the model fuses that norm into the all-reduce instead, so there is no launch to save.
    """
    for linear in linears.values():
        if (
            linear.quantization
            and linear.quantization[0] == ScaleMode.GROUP
            and hasattr(linear.kernel, "input_quant_key")
        ):
            yield partial(linear.accept_quantized, kFp8Dynamic128Sym)
