"""Replacing the modules of a model that vLLM does not compile: with breakable CUDA graphs, `-O0` or `--enforce-eager`.

No module knows who reads a norm's result, so a norm quantises only where the model's own code fuses the two.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.nn import Module
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym

from ...backends.activations import Activation
from ...backends.engine_moe.engine import replaced
from ...backends.quantization import ScaleMode
from .. import coverage
from ..fusion import mlp, module_forwards
from ..layer_plans import Plan, Served
from ..preconditions import require_parameters
from .linears import Linear, plan_linears

Change = Callable[[], None]


def applies(config: Any) -> bool:
    """Return whether vLLM runs the model's Python as it is written."""
    return bool(config.compilation_config.mode == CompilationMode.NONE)


def plan_changes(models: Sequence[Module], plans: Mapping[Any, Plan], config: Any, fuses: bool) -> list[Change]:
    """Return the changes, and make none yet. It raises if this release is not as we expect.

    Without `fuses`, they only bind the served layers, which saves host time and changes no result.
    """
    linears = plan_linears(plans, fuses)
    changes: list[Change] = [linear.attach for linear in linears.values()]
    if not fuses:
        return changes
    require_parameters(RMSNorm.forward_native, "self x residual")
    served = {layer: plan for layer, plan in plans.items() if isinstance(plan, Served)}
    changes += _norms(models, module_forwards.norm_widths(served.values()))
    gates = list(module_forwards.find_gates(models, served, activation_of))
    changes += _gates(gates, {layer: linear for layer, linear in linears.items() if linear.is_whole})
    if config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE and not config.lora_config:
        changes += _offers_to_quantize(linears)
    dtypes = {plan.out_dtype for plan in served.values()}
    return [*changes, partial(coverage.warm_up_gated, dtypes, {activation for _, _, activation in gates})]


def activation_of(module: Any) -> str | None:
    """Return the activation of one of vLLM's gates that our kernels can run, or None."""
    if type(module) is GeluAndMul:
        return gelu_of(module)
    return Activation.SILU.value if type(module) is SiluAndMul else None


def gelu_of(gate: Any) -> str:
    """Return the name of the GELU that a `GeluAndMul` computes."""
    return "gelu_tanh" if gate.approximate == "tanh" else "gelu"


def _norms(models: Sequence[Module], widths: set[int]) -> Iterator[Change]:
    """A subclass keeps its own `forward`, which reaches ours as it reached vLLM's kernel."""
    for norm in dict.fromkeys(each for model in models for each in model.modules() if isinstance(each, RMSNorm)):
        own = norm._forward_method
        is_usual = all(
            getattr(type(norm), name) is getattr(RMSNorm, name) for name in ("forward_cuda", "forward_native")
        )
        has_weight = norm._parameters.get("weight") is not None and getattr(norm, "pass_weight", True)
        if is_usual and has_weight and norm.variance_size_override is None and norm.hidden_size in widths:
            yield partial(setattr, norm, "_forward_method", module_forwards.norm_forward(norm, own))


def _gates(gates: Sequence[tuple[Module, Any, str]], linears: Mapping[Any, Linear]) -> list[Change]:
    """A gate keeps its class, so where we do not take the whole MLP, vLLM still fuses it with quantising by hand."""
    changes: list[Change] = []
    for parent, gate, activation in gates:
        changes.append(
            partial(setattr, gate, "_forward_method", module_forwards.gate_forward(activation, gate._forward_method))
        )
        with ExitStack() as trial:
            for layer in linears.keys() & parent.children():  # or that fusion would go round the trial's stub gate
                trial.enter_context(replaced(layer, requires_unquantized_input=True))
            if forward := mlp.fused_forward(parent, gate, activation, linears):
                changes.append(partial(setattr, parent, "forward", forward))
    return changes


def _offers_to_quantize(linears: Mapping[Any, Linear]) -> Iterator[Change]:
    """Let the model's own fused kernels quantise for block FP8 layers, as vLLM lets them for CUTLASS's.

    That saves a launch after each Gemma-style norm, which our kernel cannot do. Those kernels are in Triton, whose
    launch costs the host more than the two that it replaces, so this is only for models in CUDA graphs.
    """
    for linear in linears.values():
        if linear.rounding and linear.rounding[0] == ScaleMode.GROUP and hasattr(linear.kernel, "input_quant_key"):
            yield partial(linear.accept_quantized, kFp8Dynamic128Sym)
