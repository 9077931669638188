"""SGLang's LoRA layers: the base product and the adapters as one call, on SGLang's own pool of adapters."""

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
from .. import adapters
from ..adapters import Change
from ..gemm_ops import HALF
from ..layer_plans import Plan, Served
from ..preconditions import require_parameters
from ..worker import WORKER
from . import methods
from .interception import Offer

_COLUMN_LAYERS = (
    layers.ColumnParallelLinearWithLoRA,
    layers.MergedColumnParallelLinearWithLoRA,
    layers.QKVParallelLinearWithLoRA,
)
_IDS = "gemm_dispatch_ids"
"""What a batch's `LoRABatchInfo` gains: each token's slot. One that SGLang made in another way has none."""


def plan_changes(manager: Any, plans: Mapping[Any, Plan]) -> dict[Any, Change]:
    """By the layer. `plans` are those of the base layers. It raises if this release is not as we expect."""
    backend = manager.lora_backend
    if type(backend) is not ChunkedSgmvLoRABackend or getattr(manager, "attn_dp_enabled", False):
        return {}
    if getattr(manager.memory_pool, "max_rank_spaced_layout", False):
        raise TypeError("the pool no longer packs an adapter's slices by its own rank")
    require_parameters(backend.prepare_lora_batch, "forward_batch weight_indices lora_ranks", more=True)
    require_parameters(manager.memory_pool.load_lora_weight_to_buffer, "uid buffer_id", more=True)
    wrapped = (each for each in manager.base_model.modules() if _is_local(each))
    return {layer: change for layer in wrapped if (change := _plan(layer, plans.get(layer.base_layer)))}


def serve(manager: Any, changes: Mapping[Any, Change]) -> None:
    if changes:
        backend, pool = manager.lora_backend, manager.memory_pool
        backend.prepare_lora_batch = partial(_prepare, backend, backend.prepare_lora_batch)
        pool.load_lora_weight_to_buffer = partial(_load, list(changes), pool.load_lora_weight_to_buffer)
    adapters.serve(changes.values(), adapters.count_layers([manager.base_model], LinearBase))


def _is_local(layer: Any) -> bool:
    """Whether its `forward` does no more than the product and the adapters.

    SGLang sums the first product of a sharded row layer's adapters over the ranks, which a hit would have to skip.
    """
    if type(layer) is layers.RowParallelLinearWithLoRA:
        return bool(layer.base_layer.input_size_per_partition == layer.base_layer.input_size)
    return type(layer) in _COLUMN_LAYERS and not layer.base_layer.gather_output


def _plan(layer: Any, base: Plan | None) -> Change | None:
    if not isinstance(base, Served) or not layer.set_lora or layer.base_layer.skip_bias_add:
        return None
    if base.weight.ops == methods.PER_TENSOR:  # no row races torch's product with SGLang's adapters
        return None
    (a, b), widths = _stacks(layer), layer.output_offset_cpu.diff().tolist()
    (slots, n, rank), k = b.shape, base.weight.k
    if (a.shape, a.dtype, n, sum(widths)) != ((slots, len(widths) * rank, k), base.out_dtype, base.weight.n, n):
        return None
    weight = adapters.tuned_weight(base, Adapters(slots, rank, len(widths)))
    return weight and Change(
        weight, a.dtype, partial(setattr, layer, "forward", partial(_forward, layer, base, widths))
    )


def _stacks(layer: Any) -> tuple[Tensor, Tensor]:
    if type(layer) is layers.QKVParallelLinearWithLoRA:
        return layer.A_buffer_qkv, layer.B_buffer_qkv
    return layer.A_buffer, layer.B_buffer


def _load(
    served: Sequence[Any], own: Callable[..., None], uid: str, buffer_id: int, *others: Any, **named: Any
) -> None:
    """SGLang leaves an earlier adapter's values in B past the new one's rank. We multiply those by zero."""
    torch._foreach_zero_([_stacks(layer)[1][buffer_id] for layer in served])
    own(uid, buffer_id, *others, **named)


def _prepare(
    backend: Any,
    own: Callable[..., None],
    forward_batch: Any,
    weight_indices: list[int],
    lora_ranks: list[int],
    *others: Any,
    **named: Any,
) -> None:
    """The info that graphs read is one object, which SGLang refills. So its ids keep their address too."""
    own(forward_batch, weight_indices, lora_ranks, *others, **named)
    info, cpu = backend.batch_info, torch.device("cpu")
    if not hasattr(info, _IDS):
        with torch.inference_mode(False):
            setattr(info, _IDS, torch.empty_like(info.permutation, dtype=torch.int32))
    ids = getattr(info, _IDS)
    slots = torch.tensor([slot if lora_ranks[slot] else -1 for slot in weight_indices], dtype=ids.dtype, device=cpu)
    own_ids = slots.repeat_interleave(generate_sequence_lengths(forward_batch, cpu))
    padded = torch.full(ids.shape, -1, dtype=ids.dtype, device=cpu, pin_memory=ids.is_cuda)
    padded[: len(own_ids)] = own_ids
    ids.copy_(padded, non_blocking=True)


def _forward(layer: Any, base: Served, widths: list[int], input_: Any, *others: Any, **named: Any) -> Any:
    """SGLang still quantises the input and chooses its kernel. We step in where that is one which we replace."""
    info = layer.lora_backend.batch_info
    ids = None if is_dynamo_compiling() else getattr(info, _IDS, None)
    if ids is None or not isinstance(input_, Tensor) or input_.dim() != 2 or len(input_) > len(ids):
        return type(layer).forward(layer, input_, *others, **named)
    (a, b), own, ops = _stacks(layer), layer.base_layer, base.weight.ops
    lora = LoraInputs(input_, a.chunk(len(widths), 1), b.split(widths, 1), ids[: len(input_)], info.scalings)
    fused = partial(adapters.try_fused, ops, lora=lora, ranks=info.lora_ranks)
    if ops in HALF.values() and (out := fused(GemmOperands(input_, own.weight.t(), bias=own.bias))) is not None:
        return out, None
    with Offer(fused) as offer:
        out = own.quant_method.apply(own, input_, own.bias)
    WORKER.coverage.lora["misses"] += not (
        offer.reached or ops in HALF.values()
    )  # SGLang chose a kernel that we do not replace
    return out if offer.taken else layer.apply_lora(out, input_), None
