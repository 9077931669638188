"""Fusion for models that vLLM compiles with Inductor: our elementwise ops in the model, and our compiler pass.

Quantizers and gated activations are replaced in their layers, so that they reach the graph as our ops whatever vLLM
would have made of them. Norms reach the graph as vLLM's own ops.
"""

from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from vllm.compilation.backends import VllmBackend
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

from ...backends.activations import Activation
from ...cuda.cache import digest
from ...ops import elementwise
from .. import coverage
from ..fusion import elementwise_ops, fx_nodes, gated_op, graph_passes
from ..fusion.module_forwards import GELUS, find_gates
from ..layer_plans import Patch, ServedLayers
from ..preconditions import require_parameters
from . import machete, quantizers, stock_gemms
from .dense_layers import fp8_kernel
from .graph_sizes import host_bound_above
from .patching import run_after
from .quantizers import quantization_of

_NORM_ARGUMENTS = ("weight", "epsilon", "variance_size")
_FUSES = "gemm_dispatch_fuses"
"""The attribute of `CompilationConfig` that asks for our pass. It is not a field, so vLLM does not hash it."""
_KEEPS_NORMS = "gemm_dispatch_keeps_norms"
"""A second such attribute, which tells our pass to leave the norms to vLLM."""


class FusionPass(InductorPass):  # type: ignore[misc]
    """Our compiler pass. It runs after vLLM's own fusions, and after any pass that the user gave.

    Steps of more than `host_bound_above` tokens run outside CUDA graphs, where our launches cost the CPU more than our
    kernels save. The pass gives those steps back to Inductor's and vLLM's kernels.

    A norm that vLLM has fused into an all-reduce is no longer in the graph. With `keeps_norms`, the others stay too.
    """

    def __init__(self, host_bound_above: int | None, keeps_norms: bool = False) -> None:
        self._host_bound_above, self._keeps_norms = host_bound_above, keeps_norms

    def __call__(self, graph: fx.Graph) -> None:
        above = self._host_bound_above
        if is_host_bound := above is not None and get_pass_context().compile_range.start > above:
            stock_gemms.restore_block_gemms(graph)
            stock_gemms.restore_int4_gemms(graph)
        if is_host_bound and not graph_passes.quantizes_blocks(graph):  # as it still does for our LoRA op
            graph_passes.decompose_steps(graph)
            stock_gemms.restore_cutlass_gemms(graph)
        else:
            graph_passes.fuse_steps(graph, () if self._keeps_norms else _norms())

    def uuid(self) -> str:
        return f"{version()} {self._host_bound_above} {self._keeps_norms}"


class _Silu(SiluAndMul):  # type: ignore[misc]
    """`SiluAndMul` as our op. It is a subclass because newer releases fuse only the exact class with quantization."""

    def forward(self, x: Tensor) -> Tensor:
        return elementwise_ops.gate(Activation.SILU.value, x)


class _Gelu(GeluAndMul):  # type: ignore[misc]
    """`GeluAndMul` as our op."""

    def forward(self, x: Tensor) -> Tensor:
        return elementwise_ops.gate(GELUS[self.approximate], x)


_GATES = {SiluAndMul: _Silu, GeluAndMul: _Gelu}


def version() -> str:
    """Return a digest of the source that shapes the compiled graphs, for the key of vLLM's compile cache."""
    modules = (gated_op, graph_passes, fx_nodes, machete, quantizers, stock_gemms, elementwise_ops, elementwise)
    files = (__file__, *(module.__file__ for module in modules))
    return digest(*(Path(str(file)).read_text() for file in files))


def plan_patches(models: Iterable[torch.nn.Module], served: ServedLayers, config: Any) -> list[Patch]:
    """Return the patches for a compiled model. This changes nothing, and raises if the release is incompatible."""
    compilation = config.compilation_config
    if compilation.mode != CompilationMode.VLLM_COMPILE or compilation.backend != "inductor":
        return []  # our pass would never run
    require_parameters(QuantFP8.forward_native, "self x scale scale_ub use_triton")
    for norm, names in zip(_norms(), ("x", "x x_residual"), strict=True):
        if (found := [each.name for each in norm._schema.arguments]) != [*names.split(), *_NORM_ARGUMENTS]:
            raise TypeError(f"{norm} now takes ({', '.join(found)})")
    require_parameters(VllmBackend.configure_post_pass, "self")
    patches: list[Patch] = [_hook_compiler, partial(setattr, compilation, _FUSES, True)]
    kept = _quantized_in_all_reduce(served, config)
    patches.append(partial(setattr, compilation, _KEEPS_NORMS, bool(kept)))
    for kernel in filter(None, (fp8_kernel(layer) for layer in served if layer not in kept)):
        if form := quantization_of(kernel.quant_fp8):
            patches.append(partial(setattr, kernel, "quant_fp8", partial(_quantize, kernel.quant_fp8, form)))
    gates = {gate: activation for _, gate, activation in find_gates(models, served, SiluAndMul, GeluAndMul)}
    patches += [partial(setattr, each, "__class__", _GATES[type(each)]) for each in gates]
    return [*patches, partial(coverage.warm_up_gated, served, gates.values())]


def _quantized_in_all_reduce(served: ServedLayers, config: Any) -> set[Any]:
    """Return the layers whose input vLLM may all-reduce, normalize and quantize in one kernel, with a fixed scale.

    vLLM's pass finds that only with its own quantizer. In steps too large for that kernel, its compiler fuses the norm
    with the quantizer, so it keeps the norms too.
    """
    if config.parallel_config.tensor_parallel_size == 1 or not config.compilation_config.pass_config.fuse_allreduce_rms:
        return set()
    after_norms = (layer for layer in served if not isinstance(layer, RowParallelLinear))
    return {layer for layer in after_norms if (kernel := fp8_kernel(layer)) and kernel.quant_fp8.static}


@cache
def _hook_compiler() -> None:
    """Patch vLLM's backend to add our pass. It has copied the config's slot for a pass before the model is loaded."""
    run_after(VllmBackend, "configure_post_pass", _add_pass)


def _add_pass(backend: Any) -> None:
    if getattr(compilation := backend.compilation_config, _FUSES, False):
        backend.pass_manager.add(FusionPass(host_bound_above(compilation), getattr(compilation, _KEEPS_NORMS)))


def _norms() -> tuple[Any, Any]:
    return torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default


def _quantize(
    original: Any, form: Any, x: Tensor, scale: Tensor | None = None, scale_ub: Any = None, use_triton: bool = False
) -> Any:
    """Replace a call of the quantizer `original`, for which `quantization_of` gave `form`."""
    if scale_ub is None and x.dim() == 2 and (scale is not None) == original.static:
        return elementwise_ops.quantize(x, form, scale)
    return original(x, scale, scale_ub, use_triton)
