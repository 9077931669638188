"""What both plugins do with LoRA layers. A layer is taken over only if it has a row that beat the engine's kernels."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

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
from .engine_ops import plain_tensor
from .layer_plans import Patch, ServedLayer
from .startup.needs import Need, StepLimits, whole_needs
from .startup.tuning import record_misses
from .worker import WORKER, LayerKey, Ops, modules_of


class LoraPlan(NamedTuple):
    """The plan for a LoRA layer whose GEMM and adapters the plugin takes over."""

    key: WeightKey
    dtype: torch.dtype
    attach: Patch


def plan_lora(base: ServedLayer, adapters: Adapters, attach: Patch) -> LoraPlan | None:
    """Return the plan for the layer `base` with these adapters, or None if we have no kernel for it."""
    ops, n, k, _ = base.key
    if not (op := lora_op(ops[0])) or adapters.fault:
        return None
    return LoraPlan(WeightKey(op, n, k, dims=adapters.dims), base.out_dtype, attach)


def lora_needs(plans: Mapping[Any, LoraPlan], limits: StepLimits) -> Counter[Need]:
    """Return the rows that the planned LoRA layers would look up."""
    return whole_needs((plan.key for plan in plans.values()), limits)


def with_rows(plans: Mapping[Any, LoraPlan], limits: StepLimits) -> dict[Any, LoraPlan]:
    """Return the plans that a row would run on our kernels. The others stay with the engine, and count as misses."""
    index = runtime.current().library.index(resolve_device(None))
    tuned = {key for key in {plan.key for plan in plans.values()} if has_kernel_row(index, key)}
    untuned = {layer: plan for layer, plan in plans.items() if plan.key not in tuned}
    WORKER.coverage.untuned_lora.update(sweep_command(plan.key) for plan in untuned.values())
    record_misses(lora_needs(untuned, limits))
    return {layer: plan for layer, plan in plans.items() if plan.key in tuned}


def serve_lora(plans: Collection[LoraPlan], models: Iterable[torch.nn.Module], linear_class: type) -> None:
    """Patch the planned LoRA layers and build their kernels. Call this before any CUDA graph is captured."""
    if layers := sum(isinstance(getattr(each, "base_layer", None), linear_class) for each in modules_of(models)):
        WORKER.coverage.lora.update(layers=layers, layers_served=len(plans), hits=0, misses=0)
    for plan in plans:
        plan.attach()
    for key, dtype in {plan[:2] for plan in plans}:
        dispatch.warmup(ops=key.op, weights=[key.shape], fp16_out=dtype == torch.float16)


def try_fused(ops: Ops, operands: GemmOperands, lora: LoraInputs, ranks: Tensor | None = None) -> Tensor | None:
    """Run a GEMM with its adapters, or return None on a miss. A hit also counts for the base layer of these `ops`."""
    operands = GemmOperands(*map(plain_tensor, operands))
    out = try_lora(operands, lora, ops[0].is_fast, ranks=ranks, dependent=WORKER.may_overlap)
    WORKER.coverage.lora["misses" if out is None else "hits"] += 1
    if out is not None:
        k, n = operands.b.shape
        WORKER.coverage.hits[LayerKey(ops, n, k)] += 1
        WORKER.coverage.fused[FUSED_ADAPTERS] += 1
    return out
