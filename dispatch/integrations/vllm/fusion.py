"""Putting our small kernels into a vLLM model that Inductor compiles, and our pass into its compiler.

Quantising and gates are replaced in their layers, so that they reach the graph as our ops whatever vLLM would have
made of them. Norms reach it as vLLM's own ops.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from vllm.compilation.backends import VllmBackend
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

from ...backends.activations import Activation
from ...cuda.cache import digest
from ...ops import elementwise
from ...ops.library import TORCH_OPS
from .. import coverage
from ..fusion import elementwise_ops, fx_nodes, gated_op, graph_passes
from ..fusion.module_forwards import find_gates
from ..preconditions import require_parameters
from . import quantizers
from .graph_sizes import host_bound_above
from .layers import fp8_kernel
from .methods import CUTLASS_REPLACEMENTS
from .quantizers import quantizing_of
from .uncompiled import activation_of, gelu_of

_NORM_ARGUMENTS = ("weight", "epsilon", "variance_size")
_CUTLASS_ALIGNMENT = 16
_FUSES = "gemm_dispatch_fuses"
"""Marks a config of compilation. It is not a field, so vLLM does not hash or print it."""


class JoiningPass(InductorPass):  # type: ignore[misc]
    """Our compiler pass. It runs after vLLM's own fusions, and after any pass that the user gave.

    Steps of more than `host_bound_above` tokens run outside CUDA graphs, where our launches cost the CPU more than our
    kernels save. The pass gives those steps back to Inductor's and vLLM's kernels.
    """

    def __init__(self, host_bound_above: int | None) -> None:
        self._host_bound_above = host_bound_above

    def __call__(self, graph: fx.Graph) -> None:
        above = self._host_bound_above
        if above is None or get_pass_context().compile_range.start <= above or graph_passes.quantizes_blocks(graph):
            graph_passes.join_steps(graph, _norms())
        else:
            graph_passes.hand_back_steps(graph)
            _hand_back_gemms(graph)

    def uuid(self) -> str:
        return f"{version()} {self._host_bound_above}"


def _hand_back_gemms(graph: fx.Graph) -> None:
    """Have the compiled code call vLLM's CUTLASS op directly, in place of our op for per-channel and per-tensor FP8."""
    for each in CUTLASS_REPLACEMENTS.values():
        for node in list(graph.find_nodes(op="call_function", target=getattr(TORCH_OPS, each.name).default)):
            *operands, dtype, bias = node.args
            if all(size % _CUTLASS_ALIGNMENT == 0 for size in fx_nodes.value(operands[1]).shape):
                inputs = operands if bias is None else [*operands, bias]
                fx_nodes.replace(node, fx_nodes.traced(node, partial(_cutlass_gemm, dtype), inputs))


def _cutlass_gemm(dtype: Any, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None) -> Any:
    """vLLM's CUTLASS GEMM as a functional graph has it. Inductor later makes it write in place again."""
    op, out = torch.ops._C.cutlass_scaled_mm.default, a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)
    names = (each.name for each in op._schema.arguments)
    return auto_functionalized(op, **dict(zip(names, (out, a, b, scale_a, scale_b, bias), strict=True)))[1]


class _Silu(SiluAndMul):  # type: ignore[misc]
    """Newer releases join the exact class to quantising by hand, and so leave this one to us."""

    def forward(self, x: Tensor) -> Tensor:
        return elementwise_ops.gate(Activation.SILU.value, x)


class _Gelu(GeluAndMul):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return elementwise_ops.gate(gelu_of(self), x)


_GATES = {SiluAndMul: _Silu, GeluAndMul: _Gelu}


def version() -> str:
    """Of all that shapes the compiled graphs."""
    modules = (gated_op, graph_passes, fx_nodes, quantizers, elementwise_ops, elementwise)
    files = (__file__, *(module.__file__ for module in modules))
    return digest(*(Path(str(file)).read_text() for file in files))


def plan_changes(models: Iterable[torch.nn.Module], served: set[Any], config: Any) -> list[Callable[[], None]]:
    """Changes nothing yet, and raises if this release is not as we expect. `served` are the layers that we run."""
    compilation = config.compilation_config
    if compilation.mode != CompilationMode.VLLM_COMPILE or compilation.backend != "inductor":
        return []  # our pass would never run
    require_parameters(QuantFP8.forward_native, "self x scale scale_ub use_triton")
    for norm, names in zip(_norms(), ("x", "x x_residual"), strict=True):
        if (found := [each.name for each in norm._schema.arguments]) != [*names.split(), *_NORM_ARGUMENTS]:
            raise TypeError(f"{norm} now takes ({', '.join(found)})")
    require_parameters(VllmBackend.configure_post_pass, "self")
    changes: list[Callable[[], None]] = [_add_pass, partial(setattr, compilation, _FUSES, True)]
    for kernel in filter(None, map(fp8_kernel, served)):
        if form := quantizing_of(kernel.quant_fp8):
            changes.append(partial(setattr, kernel, "quant_fp8", partial(_quantize, kernel.quant_fp8, *form)))
    gates = {gate: activation for _, gate, activation in find_gates(models, served, activation_of)}
    changes += [partial(setattr, each, "__class__", _GATES[type(each)]) for each in gates]
    dtypes = {getattr(layer, "params_dtype", config.model_config.dtype) for layer in served}
    return [*changes, partial(coverage.warm_up_gated, dtypes, set(gates.values()))]


@cache
def _add_pass() -> None:
    """A model's backend has copied the config's own place for a pass by the time that the model has loaded."""
    configure = VllmBackend.configure_post_pass

    @wraps(configure)
    def configure_and_add(backend: Any) -> None:
        configure(backend)
        if getattr(backend.compilation_config, _FUSES, False):
            backend.pass_manager.add(JoiningPass(host_bound_above(backend.compilation_config)))

    VllmBackend.configure_post_pass = configure_and_add


def _norms() -> tuple[Any, Any]:
    return torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default


def _quantize(
    own: Any,
    scales: str,
    power_of_two: bool,
    padding: int,
    x: Tensor,
    scale: Tensor | None = None,
    scale_ub: Tensor | None = None,
    use_triton: bool = False,
) -> tuple[Tensor, Tensor]:
    if scale_ub is None and x.dim() == 2 and (scale is not None) == own.static:
        return elementwise_ops.quantize(x, scales, power_of_two, padding, scale)
    result: tuple[Tensor, Tensor] = own(x, scale, scale_ub, use_triton)
    return result
