"""Planning which dense layers of a loaded vLLM model we serve, and which method of each we replace."""

from collections.abc import Iterable
from functools import partial
from math import inf
from typing import Any

import torch
from vllm import _custom_ops, envs
from vllm.model_executor.kernels.linear import MPLinearKernel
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
from ..layer_plans import LayerPlan, ServedLayer, find_dense_layers, plan_unquantized_linear
from ..preconditions import gpu_skip_reason, require_parameters
from ..worker import LayerKey
from . import gemm_replacements, int4_layers
from .kernel_classes import ANY_FP8, CUTLASS, CUTLASS_BLOCK, DEEP_GEMM, FLASHINFER

_UNQUANTIZED = (UnquantizedLinearMethod.apply, UnquantizedEmbeddingMethod.apply)
_BLOCK_KERNELS = (DEEP_GEMM, CUTLASS_BLOCK, FLASHINFER)
FP8_SWITCH = "GemmDispatchFP8LinearKernel"
"""The name that leaves all FP8 layers to vLLM when the user lists it in VLLM_DISABLED_KERNELS."""
_GEMM_COMMS = "fuse_gemm_comms fuses its GEMM with communication"


def plan_layers(models: Iterable[torch.nn.Module], config: Any) -> dict[Any, LayerPlan]:
    """Return the plan for each dense layer. This changes nothing, and raises if the release is incompatible."""
    _check_release()
    backend = config.kernel_config.linear_backend
    reason = worker_skip_reason() or (None if backend == "auto" else f"--linear-backend is {backend}")
    kinds = (LinearBase, ParallelLMHead, VocabParallelEmbedding)
    layers = dict.fromkeys(layer for model in models for layer in find_dense_layers(model, *kinds))
    return {layer: reason or _plan(layer, config) for layer in layers}


def fp8_kernel(layer: Any) -> Any:
    """Return vLLM's kernel object that quantizes an FP8 layer's input and runs its GEMM, or None if it has none."""
    return _kernel_of(layer, ANY_FP8)


def weight_only_kernel(layer: Any) -> Any:
    """Return vLLM's kernel object that multiplies by a layer's packed integer weights, or None if it has none."""
    return _kernel_of(layer, MPLinearKernel)


def _kernel_of(layer: Any, kind: Any) -> Any:
    attributes = getattr(_scheme_or_method(layer), "__dict__", {}).values()
    return next((each for each in attributes if isinstance(each, kind)), None)


def fp8_operands(layer: Any, kernel: Any) -> tuple[Any, ...]:
    """Return an FP8 layer's weight and its scales, and the input's fixed scale and upper bound or None."""
    found = kernel._get_layer_params(layer)
    if type(kernel) is CUTLASS:
        return tuple(found)
    scales = found.weight_scale if found.weight_scale_inv is None else found.weight_scale_inv
    return found.weight, scales, found.input_scale, found.input_scale_ub


def _scheme_or_method(layer: Any) -> Any:
    return getattr(layer, "scheme", None) or layer.quant_method


def _check_release() -> None:
    for apply in _UNQUANTIZED:
        require_parameters(apply, "self layer x bias")
    for kernel in _BLOCK_KERNELS:
        require_parameters(kernel.apply_block_scaled_mm, "self A B As Bs")
    if FLASHINFER.apply_input_quant or FLASHINFER.fallback_type is not DEEP_GEMM:
        raise TypeError(f"{FLASHINFER.__name__} no longer quantizes for itself and falls back on DeepGEMM")
    require_parameters(CUTLASS.apply_scaled_mm, "self A B out_dtype As Bs bias output_shape")
    require_parameters(_custom_ops.cutlass_scaled_mm, "a b scale_a scale_b out_dtype bias", more=True)


def worker_skip_reason() -> str | None:
    """Return why this worker serves no layer of any kind, or None if it can serve layers."""
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    return gpu_skip_reason(capability())


def capability() -> Any:
    """Return the compute capability of the worker's GPU, or None if it has no CUDA GPU."""
    return current_platform.get_device_capability() if current_platform.is_cuda() else None


def _plan(layer: Any, config: Any) -> LayerPlan:
    method = layer.quant_method
    sharded = isinstance(layer, ColumnParallelLinear | RowParallelLinear) and layer.tp_size > 1
    fused = sharded and getattr(config.compilation_config.pass_config, "fuse_gemm_comms", False)
    if getattr(type(method), "apply", None) in _UNQUANTIZED:
        return _GEMM_COMMS if fused else _plan_unquantized(layer)
    if kernel := weight_only_kernel(layer):
        return _chosen_backend(config, "mixed_precision") or int4_layers.plan_layer(layer, kernel, capability())
    kernel = fp8_kernel(layer)
    if type(kernel) not in (CUTLASS, *_BLOCK_KERNELS):
        return f"it runs {type(kernel or _scheme_or_method(layer)).__name__}"
    if FP8_SWITCH in envs.VLLM_DISABLED_KERNELS:
        return f"VLLM_DISABLED_KERNELS names {FP8_SWITCH}"
    is_block = type(kernel) in _BLOCK_KERNELS
    if reason := _chosen_backend(config, "fp8_block_w8a8" if is_block else "fp8_w8a8"):
        return reason
    if is_block:
        return _plan_block(layer, kernel)
    return _GEMM_COMMS if fused else _plan_cutlass(layer, kernel)


def _chosen_backend(config: Any, quantization: str) -> str | None:
    """Return a reason to leave the layers of one kind of quantization alone, if the user chose their kernel."""
    backend = (getattr(config.kernel_config, "linear_backend_per_quant", None) or {}).get(quantization, "auto")
    return None if backend == "auto" else f"linear_backend_per_quant chooses {backend}"


def _plan_unquantized(layer: Any) -> LayerPlan:
    if getattr(layer, "allow_cublas_router_gemm", False):
        return "it is a router with fp32 output"
    if getattr(layer, "use_skinny_gemm", False):
        return "it runs vLLM's skinny GEMM"
    return plan_unquantized_linear(layer)


def _plan_cutlass(layer: Any, kernel: Any) -> LayerPlan:
    weight, scales, *_ = fp8_operands(layer, kernel)
    k, n = weight.shape
    input_size = getattr(layer, "input_size_per_partition", getattr(layer, "input_size", k))
    if (n, k) != (kernel.logical_output_size, input_size):
        return "vLLM pads its weight"
    replacement = gemm_replacements.replacement_for(kernel)
    attach = partial(setattr, kernel, "apply_scaled_mm", gemm_replacements.cutlass(replacement.gemm))
    plan = ServedLayer(LayerKey(replacement.ops, n, k), kernel.config.out_dtype, attach, rivals=replacement.rivals)
    has_one_input_scale = kernel.config.activation_quant_key.scale.group_shape.is_per_tensor()
    return plan._replace(one_scale_up_to=inf if has_one_input_scale else 1) if scales.numel() == 1 else plan


def _plan_block(layer: Any, kernel: Any) -> LayerPlan:
    groups = (*kernel.config.activation_quant_key.scale.group_shape, *kernel.weight_group_shape)
    if groups != (1, SCALE_BLOCK, SCALE_BLOCK, SCALE_BLOCK) or layer.weight.dim() != 2:
        return f"its weight is not a matrix with {SCALE_BLOCK} x {SCALE_BLOCK} blocks"
    key, replacement = LayerKey(FP8_BLOCK, *layer.weight.shape), gemm_replacements.replacement_for(kernel)
    attach = partial(_attach_block, kernel, replacement.gemm)
    return ServedLayer(key, kernel.config.out_dtype, attach, rivals=replacement.rivals)


def _attach_block(kernel: Any, gemm: Any) -> None:
    kernel.apply_block_scaled_mm = partial(gemm_replacements.block, gemm, kernel.config.out_dtype)
    if type(kernel) is FLASHINFER:
        # The layer now quantizes before its GEMM, as a DeepGEMM layer does, so that the step before can be fused with
        # that. Like FlashInfer's own quantization, it does not round the scales to powers of two.
        kernel.apply_input_quant, kernel.quant_fp8 = True, kernel.fallback.quant_fp8
        kernel.quant_fp8.use_ue8m0 = False
