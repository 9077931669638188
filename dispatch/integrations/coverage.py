"""The layers of this worker: building their kernels, and saying how many of them hit."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import product
from typing import Any

import torch

import dispatch
from tuning_tables import WeightKey
from tuning_tables.families import Routing
from tuning_tables.keys import dims_of, dims_text, with_dim
from tuning_tables.misses import Miss
from tuning_tables.policy import GUESSED

from .. import runtime
from . import remarks
from .layer_plans import Plan
from .worker import WORKER, Ops, Weight

_NOT_CALLED = "no call has reached it"
_TORCH_ROW = "its row leaves it to the engine's kernel"


def serve(engine: str, plans: Iterable[Plan], expert_plans: Iterable[Plan] = ()) -> None:
    """Take the layers over, and build their kernels for the current GPU. This must come before any graph capture."""
    if "on_miss" not in dispatch.configure(rival=engine).model_fields_set:
        dispatch.configure(on_miss="guarded")
    if not WORKER.is_alone:  # or its kernels would be built for nothing
        dispatch.configure(fusion=False)
    counts, shapes, rivals = WORKER.coverage, defaultdict(set), set()
    for plan, left in [(each, counts.left) for each in plans] + [(each, counts.experts_left) for each in expert_plans]:
        if isinstance(plan, str):
            left[plan] += 1
            continue
        plan.attach()
        ops, n, k, dims = plan.weight
        counts.served[plan.weight] += 1
        counts.notes[plan.weight] = plan.note
        shapes[ops, dims, plan.out_dtype, plan.experts].add((n, k))
        rivals |= {(WeightKey(op, n, k, dims=dims), plan.rivals) for op in ops}
    runtime.current().add_rivals(sorted(rivals, key=str))
    for (ops, dims, dtype, experts), weights in shapes.items():
        options: dict[str, Any] = {"activation": None}
        if experts:
            options = {**Routing.of(dims)._asdict(), "activation": experts.activation, "family_args": experts}
        dispatch.warmup(ops=ops, weights=weights, fp16_out=dtype == torch.float16, **options)


def warm_up_gated(dtypes: Iterable[torch.dtype], activations: Iterable[str]) -> None:
    """Build the kernels that fuse the served dense layers' GEMMs with each of a model's gate activations."""
    shapes = defaultdict(set)
    for ops, n, k, _ in served_weights():
        shapes[ops].add((n, k))
    for (ops, weights), dtype, activation in product(shapes.items(), dtypes, activations):
        dispatch.warmup(ops=ops, weights=weights, fp16_out=dtype == torch.float16, activation=activation)


def served_weights() -> list[Weight]:
    """The dense ones, whose ops are in the engine's compiled graphs."""
    return sorted(weight for weight in WORKER.coverage.served if not _has_experts(weight.ops))


def report(_: object = None) -> dict[str, Any]:
    """This worker's layers and calls, as plain data. The argument lets an engine pass its worker or model.

    Layers of one format and shape are counted together. A call in a CUDA graph counts once, at capture.
    `layers` are the dense ones, and `expert_layers` the others. The calls, reasons and weights are those of both.
    With fusion, `fused` counts the calls between the products by what each did. With LoRA, `lora` counts the layers
    with adapters and their calls, and `untuned_lora` those with no row, by the command that tunes them.
    `engine_config_hits` are those hits of experts that ran the engine's own kernel.
    """
    counts, dense, experts = WORKER.coverage, _summary(False), _summary(True)
    tuned_engine = counts.engine_config_hits.total()
    return {
        "layers": dense["layers"],
        "layers_hit": dense["layers_hit"],
        "expert_layers": experts["layers"],
        "expert_layers_hit": experts["layers_hit"],
        **{name: dense[name] + experts[name] for name in ("hits", "misses", "weights")},
        "reasons": dict(dense["reasons"] + experts["reasons"]),
        **{name: dict(each) for name in ("fused", "lora", "untuned_lora") if (each := getattr(counts, name))},
        **({"engine_config_hits": tuned_engine} if tuned_engine else {}),
    }


def log_report(log: logging.Logger) -> None:
    for kind, of_experts, left in (
        ("dense", False, WORKER.coverage.left),
        ("expert", True, WORKER.coverage.experts_left),
    ):
        if not (found := _summary(of_experts))["layers"]:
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


def _has_experts(ops: Ops) -> bool:
    return ops[0].family.takes("experts")


def _summary(of_experts: bool) -> dict[str, Any]:
    counts, misses = WORKER.coverage, dispatch.stats().by_miss
    left = counts.experts_left if of_experts else counts.left
    weights = [_entry(weight, misses) for weight in counts.served if _has_experts(weight.ops) == of_experts]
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


def _entry(weight: Weight, misses: Iterable[Miss]) -> dict[str, Any]:
    (ops, n, k, dims), counts = weight, WORKER.coverage
    alike = (miss for miss in misses if miss.op in ops and (miss.n, miss.k) == (n, k))
    found = [miss for miss in alike if with_dim(miss.weight.dims, "engine", None) == dims]
    found.sort(key=lambda miss: miss.weight.dims != dims)  # our kernel's reasons come before those of the engine's
    guessed = sum(miss.count for miss in found if miss.reason.startswith(GUESSED))
    hit, missed = max(0, counts.hits[weight] - guessed), counts.misses[weight] + guessed
    causes = [miss.reason for miss in found] + ([counts.refusals[weight]] if weight in counts.refusals else [])
    why = list(dict.fromkeys(causes or [_TORCH_ROW])) if missed else []
    why += filter(None, [counts.notes[weight]])
    identity = {"ops": [op.value for op in ops], "n": n, "k": k, **dict(dims), "layers": counts.served[weight]}
    return identity | {"hits": hit, "misses": missed, "reasons": why if why or hit else [_NOT_CALLED]}
