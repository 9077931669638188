"""What the plugins' LoRA layers share. A layer is taken over only if it has a row that beat the engine's kernels."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

import dispatch
from tuning_tables import WeightKey
from tuning_tables.families import Adapters
from tuning_tables.misses import sweep_command
from tuning_tables.ops import lora_op
from tuning_tables.policy import has_kernel_row

from .. import runtime
from ..ops.dense.base_gemm import GemmOperands
from ..ops.lora.fallback import LoraInputs
from ..ops.lora.fused import try_lora
from ..runtime.control import resolve_device
from . import FUSED_ADAPTERS
from .engine_ops import plain
from .layer_plans import Served
from .worker import WORKER, Ops, Weight


class Change(NamedTuple):
    weight: WeightKey
    dtype: torch.dtype
    attach: Callable[[], None]


def count_layers(models: Iterable[torch.nn.Module], linear_class: type) -> int:
    modules = (each for model in models for each in model.modules())
    return sum(isinstance(getattr(each, "base_layer", None), linear_class) for each in modules)


def tuned_weight(base: Served, adapters: Adapters) -> WeightKey | None:
    """The base layer with these adapters, if some row would run it on our kernels."""
    ops, n, k, _ = base.weight
    weight = WeightKey(lora_op(ops[0]) or "", n, k, dims=adapters.dims)
    if has_kernel_row(runtime.current().library.index(resolve_device(None)), weight):
        return weight
    if weight.op and not adapters.fault:  # no call of it will reach us, so no miss would name it
        WORKER.coverage.untuned_lora[sweep_command(weight)] += 1
    return None


def serve(changes: Collection[Change], layers: int) -> None:
    """`layers` is how many linear layers have adapters. This must come before any graph capture."""
    if layers:
        WORKER.coverage.lora.update(layers=layers, layers_served=len(changes), hits=0, misses=0)
    weights = set()
    for weight, dtype, attach in changes:
        attach()
        weights.add((weight.op, weight.shape, dtype))
    for op, shape, dtype in weights:
        dispatch.warmup(ops=op, weights=[shape], fp16_out=dtype == torch.float16)


def try_fused(ops: Ops, operands: GemmOperands, lora: LoraInputs, ranks: Tensor | None = None) -> Tensor | None:
    """As `try_lora`. A hit also counts for the base layer, whose ops are `ops`."""
    out = try_lora(GemmOperands(*map(plain, operands)), lora, ops[0].is_fast, ranks=ranks, dependent=WORKER.is_alone)
    WORKER.coverage.lora["misses" if out is None else "hits"] += 1
    if out is not None:
        k, n = operands.b.shape
        WORKER.coverage.hits[Weight(ops, n, k)] += 1
        WORKER.coverage.fused[FUSED_ADAPTERS] += 1
    return out
