"""Which of a loaded vLLM model's layers we serve, and the method of each that we replace."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from vllm import _custom_ops, envs
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.platforms import current_platform

from tuning_tables.weight_formats import SCALE_BLOCK

from ..gemm_ops import FP8_BLOCK
from ..layer_plans import Plan, Served, dense_layers, plan_half
from ..preconditions import gpu_objection, require_parameters
from ..worker import Weight
from . import methods
from .kernel_classes import ANY_FP8, CUTLASS, CUTLASS_BLOCK, DEEP_GEMM, FLASHINFER

_UNQUANTIZED = (UnquantizedLinearMethod.apply, UnquantizedEmbeddingMethod.apply)
_BLOCK_KERNELS = (DEEP_GEMM, CUTLASS_BLOCK, FLASHINFER)
FP8_SWITCH = "GemmDispatchFP8LinearKernel"
"""Our name in VLLM_DISABLED_KERNELS."""
_GEMM_COMMS = "fuse_gemm_comms fuses its product with communication"


def plan_layers(models: Iterable[torch.nn.Module], config: Any) -> dict[Any, Plan]:
    """By the layer. It changes nothing, and raises if this release is not as we expect."""
    _check_release()
    backend = config.kernel_config.linear_backend
    objection = worker_objection() or (None if backend == "auto" else f"--linear-backend is {backend}")
    kinds = (LinearBase, ParallelLMHead, VocabParallelEmbedding)
    layers = dict.fromkeys(layer for model in models for layer in dense_layers(model, *kinds))
    return {layer: objection or _plan(layer, config) for layer in layers}


def fp8_kernel(layer: Any) -> Any:
    """The object that quantises the layer's input and multiplies, or None."""
    return next((each for each in getattr(_holder(layer), "__dict__", {}).values() if isinstance(each, ANY_FP8)), None)


def fp8_operands(layer: Any, kernel: Any) -> tuple[Any, ...]:
    """Return an FP8 layer's weight and its scales, and the input's fixed scale and upper bound or None."""
    own = kernel._get_layer_params(layer)
    if type(kernel) is CUTLASS:
        return tuple(own)
    scales = own.weight_scale if own.weight_scale_inv is None else own.weight_scale_inv
    return own.weight, scales, own.input_scale, own.input_scale_ub


def _holder(layer: Any) -> Any:
    return getattr(layer, "scheme", None) or layer.quant_method


def _check_release() -> None:
    for apply in _UNQUANTIZED:
        require_parameters(apply, "self layer x bias")
    for kernel in _BLOCK_KERNELS:
        require_parameters(kernel.apply_block_scaled_mm, "self A B As Bs")
    if FLASHINFER.apply_input_quant or FLASHINFER.fallback_type is not DEEP_GEMM:
        raise TypeError(f"{FLASHINFER.__name__} no longer quantises for itself and falls back on DeepGEMM")
    require_parameters(CUTLASS.apply_scaled_mm, "self A B out_dtype As Bs bias output_shape")
    require_parameters(_custom_ops.cutlass_scaled_mm, "a b scale_a scale_b out_dtype bias", more=True)


def worker_objection() -> str | None:
    """Why no layer of any kind is served."""
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    return gpu_objection(capability())


def capability() -> Any:
    return current_platform.get_device_capability() if current_platform.is_cuda() else None


def _plan(layer: Any, config: Any) -> Plan:
    method = layer.quant_method
    sharded = isinstance(layer, ColumnParallelLinear | RowParallelLinear) and layer.tp_size > 1
    fused = sharded and getattr(config.compilation_config.pass_config, "fuse_gemm_comms", False)
    if getattr(type(method), "apply", None) in _UNQUANTIZED:
        return _GEMM_COMMS if fused else _plan_unquantized(layer)
    kernel = fp8_kernel(layer)
    if type(kernel) not in (CUTLASS, *_BLOCK_KERNELS):
        return f"it runs {type(kernel or _holder(layer)).__name__}"
    if FP8_SWITCH in envs.VLLM_DISABLED_KERNELS:
        return f"VLLM_DISABLED_KERNELS names {FP8_SWITCH}"
    chosen = getattr(config.kernel_config, "linear_backend_per_quant", None) or {}
    is_block = type(kernel) in _BLOCK_KERNELS
    if (backend := chosen.get("fp8_block_w8a8" if is_block else "fp8_w8a8", "auto")) != "auto":
        return f"linear_backend_per_quant chooses {backend}"
    if is_block:
        return _plan_block(layer, kernel)
    return _GEMM_COMMS if fused else _plan_cutlass(layer, kernel)


def _plan_unquantized(layer: Any) -> Plan:
    if getattr(layer, "allow_cublas_router_gemm", False):
        return "it is a router with fp32 output"
    if getattr(layer, "use_skinny_gemm", False):
        return "it runs vLLM's skinny GEMM"
    return plan_half(layer)


def _plan_cutlass(layer: Any, kernel: Any) -> Plan:
    k, n = kernel._get_layer_params(layer)[0].shape
    if (n, k) != (
        kernel.logical_output_size,
        getattr(layer, "input_size_per_partition", getattr(layer, "input_size", k)),
    ):
        return "vLLM pads its weight"
    ours = methods.replacement_for(kernel)
    attach = partial(setattr, kernel, "apply_scaled_mm", methods.cutlass(ours.gemm))
    return Served(Weight(ours.ops, n, k), kernel.config.out_dtype, attach, rivals=ours.rivals)


def _plan_block(layer: Any, kernel: Any) -> Plan:
    groups = (*kernel.config.activation_quant_key.scale.group_shape, *kernel.weight_group_shape)
    if groups != (1, SCALE_BLOCK, SCALE_BLOCK, SCALE_BLOCK) or layer.weight.dim() != 2:
        return f"its weight is not a matrix with {SCALE_BLOCK} x {SCALE_BLOCK} blocks"
    weight, rivals = Weight(FP8_BLOCK, *layer.weight.shape), methods.replacement_for(kernel).rivals
    return Served(weight, kernel.config.out_dtype, partial(_attach_block, kernel), rivals=rivals)


def _attach_block(kernel: Any) -> None:
    kernel.apply_block_scaled_mm = partial(methods.block, methods.replacement_for(kernel).gemm, kernel.config.out_dtype)
    if type(kernel) is FLASHINFER:
        # The layer now quantises before its GEMM, as a DeepGEMM layer does, so that the step before can be fused with
        # that. Like FlashInfer's own quantising, it does not round the scales to powers of two.
        kernel.apply_input_quant, kernel.quant_fp8 = True, kernel.fallback.quant_fp8
        kernel.quant_fp8.use_ue8m0 = False
