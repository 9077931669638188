"""Taking over a worker's layers, building their kernels, and reporting how many of them hit."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import torch

import dispatch
from tuning_tables import WeightKey
from tuning_tables.families import Routing
from tuning_tables.keys import dims_of, dims_text, engine_of
from tuning_tables.misses import Miss
from tuning_tables.policy import GUESSED
from tuning_tables.rivals import layer_key

from .. import runtime
from . import remarks
from .layer_plans import LayerPlan, ServedLayer, ServedLayers
from .worker import WORKER, LayerKey

_NOT_CALLED = "no call has reached it"
_TORCH_ROW = "its row leaves it to the engine's kernel"


def take_over(
    engine: str, dense_plans: Mapping[Any, LayerPlan], expert_plans: Sequence[LayerPlan] = ()
) -> tuple[ServedLayers, list[ServedLayer]]:
    """Patch the planned layers. Return the plans of the served dense layers, and those of the served MoE layers."""
    if "on_miss" not in dispatch.configure(rival=engine).model_fields_set:
        dispatch.configure(on_miss="guarded")
    if not WORKER.may_overlap:  # fusion cannot run, so do not build its kernels
        dispatch.configure(fusion=False)
    counts, rivals = WORKER.coverage, set()
    for plans, left in ((dense_plans.values(), counts.left), (expert_plans, counts.experts_left)):
        for plan in plans:
            if isinstance(plan, str):
                left[plan] += 1
                continue
            plan.attach()
            ops, n, k, dims = plan.key
            counts.served[plan.key] += 1
            counts.notes[plan.key] = plan.note
            rivals |= {(WeightKey(op, n, k, dims=dims), plan.rivals) for op in ops}
    runtime.current().add_rivals(sorted(rivals, key=str))
    served = {layer: plan for layer, plan in dense_plans.items() if not isinstance(plan, str)}
    return served, [plan for plan in expert_plans if not isinstance(plan, str)]


def warm_up(plans: Iterable[ServedLayer]) -> None:
    """Build the served layers' kernels for the current GPU. Call this before any CUDA graph is captured."""
    shapes = defaultdict(set)
    for plan in plans:
        shapes[plan.key.ops, plan.key.dims, plan.out_dtype, plan.experts].add((plan.key.n, plan.key.k))
    for (ops, dims, dtype, experts), weights in shapes.items():
        options: dict[str, Any] = {"activation": None}
        if experts:
            options = {**Routing.of(dims)._asdict(), "activation": experts.activation, "family_args": experts}
        dispatch.warmup(ops=ops, weights=weights, fp16_out=dtype == torch.float16, **options)


def warm_up_gated(served: ServedLayers, activations: Iterable[str]) -> None:
    """Build the kernels that fuse the served dense layers' GEMMs with each of a model's gated activations."""
    shapes = defaultdict(set)
    for plan in served.values():
        shapes[plan.key.ops, plan.out_dtype].add((plan.key.n, plan.key.k))
    for ((ops, dtype), weights), activation in product(shapes.items(), set(activations)):
        dispatch.warmup(ops=ops, weights=weights, fp16_out=dtype == torch.float16, activation=activation)


def report(_: object = None) -> dict[str, Any]:
    """Return this worker's counts of layers and calls as plain data. An engine may pass its worker, which is unused.

    Layers of one format and shape are counted together. A call in a CUDA graph counts once, at capture. `layers` counts
    the dense layers and `expert_layers` the MoE layers; `hits`, `misses`, `reasons` and `weights` cover both. With
    fusion, `fused` counts the fused calls by the steps that each did. With LoRA, `lora` counts the layers with adapters
    and their calls, and `untuned_lora` those with no row, by the command that tunes them. `engine_config_hits` counts
    the MoE hits that ran the engine's own kernel with a tuned config.
    """
    counts, dense, experts = WORKER.coverage, _summary(False), _summary(True)
    config_hits = counts.engine_config_hits.total()
    return {
        "layers": dense["layers"],
        "layers_hit": dense["layers_hit"],
        "expert_layers": experts["layers"],
        "expert_layers_hit": experts["layers_hit"],
        **{name: dense[name] + experts[name] for name in ("hits", "misses", "weights")},
        "reasons": dict(dense["reasons"] + experts["reasons"]),
        **{name: dict(each) for name in ("fused", "lora", "untuned_lora") if (each := getattr(counts, name))},
        **({"engine_config_hits": config_hits} if config_hits else {}),
    }


def log_report(log: logging.Logger) -> None:
    """Log how many dense and MoE layers hit, and why the others did not."""
    for kind, left in (("dense", WORKER.coverage.left), ("expert", WORKER.coverage.experts_left)):
        if not (found := _summary(kind == "expert"))["layers"]:
            continue
        heading = "gemm-dispatch: {layers_hit} of {layers} {kind} layers hit (calls: {hits} hit, {misses} missed)"
        lines = [heading.format(kind=kind, **found)]
        for each in found["weights"]:
            if each["reasons"]:
                shape = f"N={each['n']} K={each['k']}{dims_text(dims_of(each))}"
                counts = "{layers} with {shape} (calls: {hits} hit, {misses} missed)".format(shape=shape, **each)
                lines.append(f"{counts}: {'; '.join(each['reasons'][:2])}")
        lines += [f"{count} left to the engine: {reason}" for reason, count in left.items()]
        log.info("%s", "\n  ".join(lines))
    for line in remarks(report()):
        log.info("gemm-dispatch: %s", line)


def _summary(of_experts: bool) -> dict[str, Any]:
    """Return the report's totals for the MoE layers, or for the dense ones."""
    counts, misses = WORKER.coverage, dispatch.stats().by_miss
    left = counts.experts_left if of_experts else counts.left
    weights = [_entry(key, misses) for key in counts.served if key.ops[0].family.takes("experts") == of_experts]
    reasons = Counter(left)
    for each in weights:
        if not each["hits"]:
            reasons[each["reasons"][0]] += each["layers"]
    return {
        "layers": sum(each["layers"] for each in weights) + left.total(),
        "layers_hit": sum(each["layers"] for each in weights if each["hits"]),
        "hits": sum(each["hits"] for each in weights),
        "misses": sum(each["misses"] for each in weights),
        "reasons": reasons,
        "weights": weights,
    }


def _entry(key: LayerKey, misses: Iterable[Miss]) -> dict[str, Any]:
    """Return the report's entry for the layers of one key: their counts, and the reasons for their misses."""
    (ops, n, k, dims), counts = key, WORKER.coverage
    alike = (miss for miss in misses if miss.op in ops and (miss.n, miss.k) == (n, k))
    found = [miss for miss in alike if layer_key(miss.weight).dims == dims]
    found.sort(key=lambda miss: bool(engine_of(miss.weight.dims)))  # our kernel's reasons come before the engine's
    guessed = sum(miss.count for miss in found if miss.reason.startswith(GUESSED))
    hit, missed = max(0, counts.hits[key] - guessed), counts.misses[key] + guessed
    causes = [miss.reason for miss in found] + ([counts.bypass_reasons[key]] if key in counts.bypass_reasons else [])
    why = list(dict.fromkeys(causes or [_TORCH_ROW])) if missed else []
    why += filter(None, [counts.notes[key]])
    identity = {"ops": [op.value for op in ops], "n": n, "k": k, **dict(dims), "layers": counts.served[key]}
    return identity | {"hits": hit, "misses": missed, "reasons": why if why or hit else [_NOT_CALLED]}
