"""The rows that an engine's loaded layers will look up, and the buckets of those that the tables lack."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from tuning_tables import STANDARD_BUCKETS, Bucket, Index, Op, WeightKey, policy
from tuning_tables.misses import Miss
from tuning_tables.ops import gated_op

from ...backends.families import calls_of
from ...tensors.layouts import weight_flaw
from ..fusion.module_forwards import find_gate_ups
from ..layer_plans import ServedLayer, ServedLayers


class StepLimits(NamedTuple):
    """The size of an engine's largest step."""

    tokens: int
    sampled: int
    """The most tokens that it samples, which is the LM head's largest M."""


class Need(NamedTuple):
    """A weight whose rows a layer looks up, and the values of M that it does so for."""

    weight: WeightKey
    m_min: int
    m: int


Needs = Mapping[Need, int]
"""The number of layers that have each need."""


def model_needs(
    models: Iterable[Module],
    served: ServedLayers,
    experts: Iterable[ServedLayer],
    gate_classes: tuple[type, type] | None,
    limits: StepLimits,
) -> Counter[Need]:
    """Return the needs of the served dense and MoE layers.

    `gate_classes` are the engine's modules for gated SiLU and GELU, or None if fusion is off.
    """
    gate_ups = find_gate_ups(models, served, *gate_classes) if gate_classes else ()
    keys = (WeightKey(plan.op_for(1), plan.key.n, plan.key.k, dims=plan.key.dims) for plan in experts)
    return _dense_needs(served, gate_ups, limits, chained=bool(gate_classes)) + whole_needs(keys, limits)


def _dense_needs(
    served: ServedLayers, gate_ups: Collection[Any], limits: StepLimits, *, chained: bool
) -> Counter[Need]:
    """Return the needs of the served dense layers. Those in `gate_ups` are also called as gated ops."""
    needs: Counter[Need] = Counter()
    for layer, plan in served.items():
        is_head, (_, n, k, dims) = hasattr(layer, "num_embeddings"), plan.key
        if weight_flaw(torch.empty(n, k, dtype=plan.out_dtype, device="meta")):  # such as a gate with one output
            continue
        most = min(limits) if is_head else limits.tokens
        ranges = {plan.op_for(1): (1, 1)} | {plan.op_for(2): (1, most)}
        if layer in gate_ups and (gated := gated_op(plan.op_for(2))):
            ranges[gated] = 1, most
        for op, sizes in ranges.items():
            needs[Need(policy.as_called(WeightKey(op, n, k, dims=dims), chained=chained), *sizes)] += 1
    return needs


def whole_needs(weights: Iterable[WeightKey], limits: StepLimits) -> Counter[Need]:
    """Return the needs of layers that look these weights up at every M."""
    return Counter(Need(weight, 1, limits.tokens) for weight in weights)


def missing_buckets(index: Index, needs: Needs) -> list[Miss]:
    """Return a miss for each standard bucket of a need that rows do not settle, and that a sweep could.

    The weights come in order of their cost in a decode step.
    """
    by_weight = (list(_misses(index, need, layers)) for need, layers in needs.items())
    ranked = sorted(filter(None, by_weight), key=lambda misses: -misses[0].model_copy(update={"m": 1}).cost_us)
    return [miss for misses in ranked for miss in misses]


def _misses(index: Index, need: Need, layers: int) -> Iterator[Miss]:
    weight = need.weight
    if index.limits and calls_of(Op(weight.op).family).gpu_fault(index.limits):
        if not index.runs_tunable_kernel(weight):
            return
        weight = weight.with_dim("engine", index.rival)
    for standard in (each for each in STANDARD_BUCKETS if each.overlaps(Bucket(need.m_min, need.m))):
        low, high = max(standard.m_min, need.m_min), min(standard.m or need.m, need.m)
        choices = policy.choices(index, weight, Bucket(low, high))
        if reason := next((each.decision.reason for each in choices if not each.is_settled), None):
            rivals = tuple(each.name for each in index.rivals(weight) if each.bucket.overlaps(standard))
            fields = {"m": high, "m_min": low if low < high else None, "count": layers, "reason": reason[:200]}
            if not (miss := Miss.of(weight, device=index.device, rivals=rivals, **fields)).obstacle:
                yield miss
