"""Serving vLLM's LoRA layers: the base GEMM and the adapters as one op, in layers with a row that beat vLLM."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.layers.linear import LinearBase

from tuning_tables.families import Adapters

from ...ops.dense.base_gemm import GemmOperands
from ...ops.lora.fallback import LoraInputs
from .. import gemm_ops
from ..engine_ops import opaque_op
from ..gemm_ops import HALF, SCALED_GEMMS
from ..layer_plans import ServedLayer, ServedLayers
from ..lora import LoraPlan, plan_lora, serve_lora, try_fused
from ..preconditions import require_parameters
from ..worker import WORKER
from .dense_layers import fp8_kernel, fp8_operands
from .gemm_replacements import replacement_for
from .kernel_classes import CUTLASS


def plan_layers(models: Iterable[torch.nn.Module], served: ServedLayers) -> dict[str, LoraPlan]:
    """Return the plans of the LoRA layers that rows could serve, by name. Raise if the release is incompatible."""
    require_parameters(BaseLinearLayerWithLoRA._apply_sync, "self x bias")
    require_parameters(PunicaWrapperGPU.add_lora_linear, "self y x lora_a_stacked lora_b_stacked scale", more=True)
    layers = (each for model in models for each in model.named_modules())
    wrapped = ((name, layer) for name, layer in layers if isinstance(layer, BaseLinearLayerWithLoRA))
    return {name: plan for name, layer in wrapped if (plan := _plan(layer, served.get(layer.base_layer)))}


def serve(models: Iterable[torch.nn.Module], plans: Mapping[str, LoraPlan]) -> str:
    """Patch the planned layers, and return what that adds to the key of vLLM's compile cache."""
    serve_lora(plans.values(), models, LinearBase)
    return f" lora {list(plans)}" if plans else ""


def _plan(layer: Any, base: ServedLayer | None) -> LoraPlan | None:
    wrapper, kernel = layer.punica_wrapper, fp8_kernel(layer.base_layer)
    if base is None or type(wrapper) is not PunicaWrapperGPU or layer.lora_config.fully_sharded_loras:
        return None
    if layer._enable_aux_cuda_stream or type(layer)._apply_sync is not BaseLinearLayerWithLoRA._apply_sync:
        return None
    (_, n, k, _), (slots, _, rank, _) = base.key, layer.lora_a_stacked[0].shape
    shapes = [(a.shape, b.shape, a.dtype) for a, b in zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True)]
    expected = [((slots, 1, rank, k), (slots, 1, width, rank), base.out_dtype) for width in layer.output_slices]
    if shapes != expected or sum(layer.output_slices) != n:
        return None
    apply = partial(_apply, layer, kernel, replacement_for(kernel).name if kernel else "")
    if plan := plan_lora(base, Adapters(slots, rank, len(shapes)), partial(setattr, layer, "_apply_sync", apply)):
        _adapter_ids(wrapper, 1)  # a release with another wrapper fails here, before any change
        WORKER.lora_wrappers[wrapper._token_lora_indices.data_ptr()] = wrapper
    return plan


def _apply(layer: Any, kernel: Any, gemm: str, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """Our `_apply_sync`. vLLM's code quantizes the input outside our op, where its compiler passes can fuse that."""
    base, tokens = layer.base_layer, x.reshape(-1, x.shape[-1])
    if kernel is None:
        a, b, scale_a, scale_b = tokens, base.weight.t(), None, None
    elif type(kernel) is CUTLASS:
        b, scale_b, fixed, upper_bound = fp8_operands(base, kernel)
        a, scale_a = kernel.quant_fp8(tokens, fixed, upper_bound)
    else:
        weight, scales, fixed, upper_bound = fp8_operands(base, kernel)
        b, scale_b = weight.t(), scales.t()
        a, scale_a = kernel.quant_fp8(tokens, fixed, upper_bound, use_triton=kernel.use_triton)
    ids, stacks = layer.punica_wrapper._token_lora_indices, (list(layer.lora_a_stacked), list(layer.lora_b_stacked))
    return _lora_gemm(gemm, ids, a, b, scale_a, scale_b, bias, tokens, *stacks).view(*x.shape[:-1], b.shape[1])


def _adapter_ids(wrapper: Any, m: int) -> Tensor | None:
    """Return the adapter slot of each of `m` tokens, or None in a step where vLLM launches no LoRA kernel.

    In a step with no adapter vLLM does not update the ids that its own kernels read, and a graph may still replay such
    a step. So these ids come from another buffer.
    """
    ids: Tensor = wrapper._token_lora_indices[:m]
    return None if wrapper.token_mapping_meta.no_lora_flag_cpu.item() or len(ids) < m else ids


def _run(gemm: str, *arguments: Any) -> Tensor:
    """Run the custom op `vllm_lora`. `gemm` names the op of the FP8 base layer, and is empty for a 16-bit one."""
    all_ids, a, b, scale_a, scale_b, bias, x, lora_a, lora_b = arguments
    ops, scaled = SCALED_GEMMS.get(gemm) or (HALF[x.dtype], None)
    wrapper = WORKER.lora_wrappers[all_ids.data_ptr()]
    if (ids := _adapter_ids(wrapper, len(x))) is not None:
        lora = LoraInputs(x, [each[:, 0] for each in lora_a], [each[:, 0] for each in lora_b], ids)
        if (out := try_fused(ops, GemmOperands(a, b, scale_a, scale_b, bias), lora)) is not None:
            return out
    if scaled is None:
        out = gemm_ops.linear(a, b.t(), bias)
    elif ops[0].is_blockwise and bias is not None:
        out = scaled(a, b, scale_a, scale_b, x.dtype, None).add_(bias)
    else:
        out = scaled(a, b, scale_a, scale_b, x.dtype, bias)
    wrapper.add_lora_linear(out, x, lora_a, lora_b, 1.0, tuple(each.shape[2] for each in lora_b))
    return out


_lora_gemm: Callable[..., Tensor] = opaque_op(
    "vllm_lora(str gemm, Tensor ids, Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? bias, Tensor x,"
    " Tensor[] lora_a, Tensor[] lora_b) -> Tensor",
    _run,
    lambda gemm, ids, a, b, scale_a, scale_b, bias, x, *_: x.new_empty((a.shape[0], b.shape[1])),
)
