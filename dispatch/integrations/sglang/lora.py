"""Serving SGLang's LoRA layers: the base GEMM and the adapters as one call, on SGLang's own pool of adapters."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.lora import layers
from sglang.srt.lora.backend.chunked_backend import ChunkedSgmvLoRABackend
from sglang.srt.lora.utils import generate_sequence_lengths
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuning_tables.families import Adapters

from ...ops.dense.base_gemm import GemmOperands
from ...ops.lora.fallback import LoraInputs
from ..gemm_ops import HALF
from ..layer_plans import ServedLayer, ServedLayers
from ..lora import LoraPlan, plan_lora, serve_lora, try_fused
from ..preconditions import require_parameters
from ..worker import WORKER
from . import gemm_replacements
from .interception import run_intercepted

_COLUMN_LAYERS = (
    layers.ColumnParallelLinearWithLoRA,
    layers.MergedColumnParallelLinearWithLoRA,
    layers.QKVParallelLinearWithLoRA,
)
_IDS = "gemm_dispatch_ids"
"""The attribute of `LoRABatchInfo` in which we store each token's adapter slot. Some batches do not get one."""


def plan_layers(manager: Any, served: ServedLayers) -> dict[Any, LoraPlan]:
    """Return the plans of the LoRA layers that rows could serve. This raises if the release is incompatible."""
    backend = manager.lora_backend
    if type(backend) is not ChunkedSgmvLoRABackend or getattr(manager, "attn_dp_enabled", False):
        return {}
    if getattr(manager.memory_pool, "max_rank_spaced_layout", False):
        raise TypeError("the pool no longer packs an adapter's slices by its own rank")
    require_parameters(backend.prepare_lora_batch, "forward_batch weight_indices lora_ranks", more=True)
    require_parameters(manager.memory_pool.load_lora_weight_to_buffer, "uid buffer_id", more=True)
    wrapped = (each for each in manager.base_model.modules() if _is_local(each))
    return {layer: plan for layer in wrapped if (plan := _plan(layer, served.get(layer.base_layer)))}


def serve(manager: Any, plans: Mapping[Any, LoraPlan]) -> None:
    """Patch the planned layers, and SGLang's methods that prepare a batch and load an adapter."""
    if plans:
        backend, pool = manager.lora_backend, manager.memory_pool
        backend.prepare_lora_batch = partial(_prepare_batch, backend, backend.prepare_lora_batch)
        pool.load_lora_weight_to_buffer = partial(_load_adapter, list(plans), pool.load_lora_weight_to_buffer)
    serve_lora(plans.values(), [manager.base_model], LinearBase)


def _is_local(layer: Any) -> bool:
    """Return whether a layer is a LoRA layer whose `forward` has no communication between ranks.

    In a sharded row-parallel layer SGLang all-reduces the result of the A matrices, which a hit would have to skip.
    """
    if type(layer) is layers.RowParallelLinearWithLoRA:
        return bool(layer.base_layer.input_size_per_partition == layer.base_layer.input_size)
    return type(layer) in _COLUMN_LAYERS and not layer.base_layer.gather_output


def _plan(layer: Any, base: ServedLayer | None) -> LoraPlan | None:
    if base is None or not layer.set_lora or layer.base_layer.skip_bias_add:
        return None
    if base.key.ops == gemm_replacements.PER_TENSOR:  # no row races torch's GEMM with SGLang's adapters
        return None
    (a, b), widths = _stacks(layer), layer.output_offset_cpu.diff().tolist()
    (slots, n, rank), k = b.shape, base.key.k
    if (a.shape, a.dtype, n, sum(widths)) != ((slots, len(widths) * rank, k), base.out_dtype, base.key.n, n):
        return None
    attach = partial(setattr, layer, "forward", partial(_forward, layer, base, widths))
    return plan_lora(base, Adapters(slots, rank, len(widths)), attach)


def _stacks(layer: Any) -> tuple[Tensor, Tensor]:
    if type(layer) is layers.QKVParallelLinearWithLoRA:
        return layer.A_buffer_qkv, layer.B_buffer_qkv
    return layer.A_buffer, layer.B_buffer


def _load_adapter(
    served: Sequence[Any], original: Callable[..., None], uid: str, buffer_id: int, *others: Any, **named: Any
) -> None:
    """Zero a slot's B matrices, and then load an adapter into it.

    SGLang leaves an earlier adapter's values past the new one's rank. We multiply those by zero, so a NaN would spread.
    """
    torch._foreach_zero_([_stacks(layer)[1][buffer_id] for layer in served])
    original(uid, buffer_id, *others, **named)


def _prepare_batch(
    backend: Any,
    original: Callable[..., None],
    forward_batch: Any,
    weight_indices: list[int],
    lora_ranks: list[int],
    *others: Any,
    **named: Any,
) -> None:
    """Run SGLang's `prepare_lora_batch`, and store each token's adapter slot in the batch's info.

    CUDA graphs read one info object, which SGLang refills. So the slots are copied in place, and keep their address.
    """
    original(forward_batch, weight_indices, lora_ranks, *others, **named)
    info, cpu = backend.batch_info, torch.device("cpu")
    if not hasattr(info, _IDS):
        with torch.inference_mode(False):
            setattr(info, _IDS, torch.empty_like(info.permutation, dtype=torch.int32))
    ids = getattr(info, _IDS)
    slots = torch.tensor([slot if lora_ranks[slot] else -1 for slot in weight_indices], dtype=ids.dtype, device=cpu)
    token_ids = slots.repeat_interleave(generate_sequence_lengths(forward_batch, cpu))
    padded = torch.full(ids.shape, -1, dtype=ids.dtype, device=cpu, pin_memory=ids.is_cuda)
    padded[: len(token_ids)] = token_ids
    ids.copy_(padded, non_blocking=True)


def _forward(layer: Any, base: ServedLayer, widths: list[int], input_: Any, *others: Any, **named: Any) -> Any:
    """A LoRA layer's `forward`. SGLang still quantizes the input and chooses a GEMM, which we then intercept."""
    info = layer.lora_backend.batch_info
    ids = None if is_dynamo_compiling() else getattr(info, _IDS, None)
    if ids is None or not isinstance(input_, Tensor) or input_.dim() != 2 or len(input_) > len(ids):
        return type(layer).forward(layer, input_, *others, **named)
    (a, b), linear, ops = _stacks(layer), layer.base_layer, base.key.ops
    lora = LoraInputs(input_, a.chunk(len(widths), 1), b.split(widths, 1), ids[: len(input_)], info.scalings)
    fused = partial(try_fused, ops, lora=lora, ranks=info.lora_ranks)
    if ops in HALF.values() and (out := fused(GemmOperands(input_, linear.weight.t(), bias=linear.bias))) is not None:
        return out, None
    out, was_fused = run_intercepted(fused, linear.quant_method.apply, linear, input_, linear.bias)
    if was_fused is None and ops not in HALF.values():  # SGLang chose a kernel that we do not replace
        WORKER.coverage.lora["misses"] += 1
    return out if was_fused else layer.apply_lora(out, input_), None
