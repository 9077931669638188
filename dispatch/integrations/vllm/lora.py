"""vLLM's LoRA layers: the base product and the adapters as one op, in the layers that have a row which beat vLLM."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

from tuning_tables.families import Adapters

from ...ops.dense.base_gemm import GemmOperands
from ...ops.lora.fallback import LoraInputs
from .. import gemm_ops
from ..adapters import Change, try_fused, tuned_weight
from ..engine_ops import opaque
from ..gemm_ops import HALF, SCALED_GEMMS
from ..layer_plans import Plan, Served
from ..preconditions import require_parameters
from ..worker import WORKER
from .kernel_classes import CUTLASS
from .layers import fp8_kernel, fp8_operands
from .methods import replacement_for


def plan_changes(models: Iterable[torch.nn.Module], plans: Mapping[Any, Plan]) -> dict[str, Change]:
    """By the layer's name. `plans` are those of the base layers. It raises if this release is not as we expect."""
    require_parameters(BaseLinearLayerWithLoRA._apply_sync, "self x bias")
    require_parameters(PunicaWrapperGPU.add_lora_linear, "self y x lora_a_stacked lora_b_stacked scale", more=True)
    layers = (each for model in models for each in model.named_modules())
    wrapped = ((name, layer) for name, layer in layers if isinstance(layer, BaseLinearLayerWithLoRA))
    return {name: change for name, layer in wrapped if (change := _plan(layer, plans.get(layer.base_layer)))}


def _plan(layer: Any, base: Plan | None) -> Change | None:
    wrapper, kernel = layer.punica_wrapper, fp8_kernel(layer.base_layer)
    if not isinstance(base, Served) or type(wrapper) is not PunicaWrapperGPU or layer.lora_config.fully_sharded_loras:
        return None
    if layer._enable_aux_cuda_stream or type(layer)._apply_sync is not BaseLinearLayerWithLoRA._apply_sync:
        return None
    (_, n, k, _), (slots, _, rank, _) = base.weight, layer.lora_a_stacked[0].shape
    shapes = [(a.shape, b.shape, a.dtype) for a, b in zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True)]
    expected = [((slots, 1, rank, k), (slots, 1, width, rank), base.out_dtype) for width in layer.output_slices]
    if shapes != expected or sum(layer.output_slices) != n:
        return None
    if not (weight := tuned_weight(base, Adapters(slots, rank, len(shapes)))):
        return None
    _step_of(wrapper, 1)
    WORKER.lora_wrappers[wrapper._token_lora_indices.data_ptr()] = wrapper
    apply = partial(_apply, layer, kernel, replacement_for(kernel).name if kernel else "")
    return Change(weight, base.out_dtype, partial(setattr, layer, "_apply_sync", apply))


def _apply(layer: Any, kernel: Any, product: str, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """The input is quantised by vLLM's own code, outside the op, where its compiler passes can fuse that."""
    base, tokens = layer.base_layer, x.reshape(-1, x.shape[-1])
    if kernel is None:
        a, b, scale_a, scale_b = tokens, base.weight.t(), None, None
    elif type(kernel) is CUTLASS:
        b, scale_b, fixed, bound = fp8_operands(base, kernel)
        a, scale_a = kernel.quant_fp8(tokens, fixed, bound)
    else:
        weight, scales, fixed, bound = fp8_operands(base, kernel)
        b, scale_b = weight.t(), scales.t()
        a, scale_a = kernel.quant_fp8(tokens, fixed, bound, use_triton=kernel.use_triton)
    ids, stacks = layer.punica_wrapper._token_lora_indices, (list(layer.lora_a_stacked), list(layer.lora_b_stacked))
    return _product(product, ids, a, b, scale_a, scale_b, bias, tokens, *stacks).view(*x.shape[:-1], b.shape[1])


def _step_of(wrapper: Any, m: int) -> Tensor | None:
    """The tokens' slots, or None where vLLM launches no LoRA kernel.

    The ids that its kernels read are left as they were in a step with no adapter, which a graph may still replay.
    """
    ids: Tensor = wrapper._token_lora_indices[:m]
    return None if wrapper.token_mapping_meta.no_lora_flag_cpu.item() or len(ids) < m else ids


def _run(
    product: str,
    all_ids: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    bias: Tensor | None,
    x: Tensor,
    lora_a: list[Tensor],
    lora_b: list[Tensor],
) -> Tensor:
    """`product` names the op of an FP8 layer without adapters."""
    (ops, scaled), own = SCALED_GEMMS.get(product) or (HALF[x.dtype], None), WORKER.lora_wrappers[all_ids.data_ptr()]
    if (ids := _step_of(own, len(x))) is not None:
        lora = LoraInputs(x, [each[:, 0] for each in lora_a], [each[:, 0] for each in lora_b], ids)
        if (out := try_fused(ops, GemmOperands(a, b, scale_a, scale_b, bias), lora)) is not None:
            return out
    if scaled is None:
        out = gemm_ops.linear(a, b.t(), bias)
    elif ops[0].is_blockwise and bias is not None:
        out = scaled(a, b, scale_a, scale_b, x.dtype, None).add_(bias)
    else:
        out = scaled(a, b, scale_a, scale_b, x.dtype, bias)
    own.add_lora_linear(out, x, lora_a, lora_b, 1.0, tuple(each.shape[2] for each in lora_b))
    return out


_product: Callable[..., Tensor] = opaque(
    "vllm_lora(str product, Tensor ids, Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? bias, Tensor x,"
    " Tensor[] lora_a, Tensor[] lora_b) -> Tensor",
    _run,
    lambda product, ids, a, b, scale_a, scale_b, bias, x, *_: x.new_empty((a.shape[0], b.shape[1])),
)
