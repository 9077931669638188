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
from .fusion.elementwise_ops import RAN
from .gemm_ops import CALLS, LORA, REFUSALS, TUNED_ENGINE, UNTUNED_LORA, Ops, Weight, is_alone
from .layer_plans import Plan

_NOT_CALLED = "no call has reached it"
_TORCH_ROW = "its row leaves it to the engine's kernel"


_served: Counter[Weight] = Counter()
_notes: dict[Weight, str] = {}
_left: Counter[str] = Counter()
_experts_left: Counter[str] = Counter()


def reset() -> None:
    for record in (CALLS, REFUSALS, RAN, LORA, UNTUNED_LORA, TUNED_ENGINE, _served, _notes, _left, _experts_left):
        record.clear()


def serve(engine: str, plans: Iterable[Plan], expert_plans: Iterable[Plan] = ()) -> None:
    """Take the layers over, and build their kernels for the current GPU. This must come before any graph capture."""
    if "on_miss" not in dispatch.configure(rival=engine).model_fields_set:
        dispatch.configure(on_miss="guarded")
    if not is_alone():  # or its kernels would be built for nothing
        dispatch.configure(fusion=False)
    shapes, rivals = defaultdict(set), set()
    for plan, left in [(each, _left) for each in plans] + [(each, _experts_left) for each in expert_plans]:
        if isinstance(plan, str):
            left[plan] += 1
            continue
        plan.attach()
        ops, n, k, dims = plan.weight
        _served[plan.weight] += 1
        _notes[plan.weight] = plan.note
        shapes[ops, dims, plan.out_dtype, plan.activation].add((n, k))
        rivals |= {(WeightKey(op, n, k, dims=dims), plan.rivals) for op in ops}
    runtime.current().add_rivals(sorted(rivals, key=str))
    for (ops, dims, dtype, activation), weights in shapes.items():
        routing = Routing.of(dims)._asdict() if _has_experts(ops) else {}
        dispatch.warmup(ops=ops, weights=weights, fp16_out=dtype == torch.float16, activation=activation, **routing)


def warm_up_gated(dtypes: Iterable[torch.dtype], activations: Iterable[str]) -> None:
    """Build the kernels that fuse the served dense layers' GEMMs with each of a model's gate activations."""
    shapes = defaultdict(set)
    for ops, n, k, _ in served_weights():
        shapes[ops].add((n, k))
    for (ops, weights), dtype, activation in product(shapes.items(), dtypes, activations):
        dispatch.warmup(ops=ops, weights=weights, fp16_out=dtype == torch.float16, activation=activation)


def served_weights() -> list[Weight]:
    """The dense ones, whose ops are in the engine's compiled graphs."""
    return sorted(weight for weight in _served if not _has_experts(weight.ops))


def report(_: object = None) -> dict[str, Any]:
    """This worker's layers and calls, as plain data. The argument lets an engine pass its worker or model.

    Layers of one format and shape are counted together. A call in a CUDA graph counts once, at capture.
    `layers` are the dense ones, and `expert_layers` the others. The calls, reasons and weights are those of both.
    With fusion, `fused` counts the calls between the products by what each did. With LoRA, `lora` counts the layers
    with adapters and their calls, and `untuned_lora` those with no row, by the command that tunes them.
    `engine_config_hits` are those hits of experts that ran the engine's own kernel.
    """
    dense, experts = _summary(False), _summary(True)
    return {
        "layers": dense["layers"],
        "layers_hit": dense["layers_hit"],
        "expert_layers": experts["layers"],
        "expert_layers_hit": experts["layers_hit"],
        **{name: dense[name] + experts[name] for name in ("hits", "misses", "weights")},
        "reasons": dict(dense["reasons"] + experts["reasons"]),
        **({"fused": dict(RAN)} if RAN else {}),
        **({"lora": dict(LORA)} if LORA else {}),
        **({"untuned_lora": dict(UNTUNED_LORA)} if UNTUNED_LORA else {}),
        **({"engine_config_hits": TUNED_ENGINE.total()} if TUNED_ENGINE.total() else {}),
    }


def log_report(log: logging.Logger) -> None:
    for kind, of_experts, left in (("dense", False, _left), ("expert", True, _experts_left)):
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
    left, misses = _experts_left if of_experts else _left, dispatch.stats().by_miss
    weights = [_entry(weight, misses) for weight in _served if _has_experts(weight.ops) == of_experts]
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
    ops, n, k, dims = weight
    alike = (miss for miss in misses if miss.op in ops and (miss.n, miss.k) == (n, k))
    found = [miss for miss in alike if with_dim(miss.weight.dims, "engine", None) == dims]
    found.sort(key=lambda miss: miss.weight.dims != dims)  # our kernel's reasons come before those of the engine's
    guessed = sum(miss.count for miss in found if miss.reason.startswith(GUESSED))
    hit, missed = max(0, CALLS[weight.counter(True)] - guessed), CALLS[weight.counter(False)] + guessed
    causes = [miss.reason for miss in found] + ([REFUSALS[weight]] if weight in REFUSALS else [])
    why = list(dict.fromkeys(causes or [_TORCH_ROW])) if missed else []
    why += filter(None, [_notes[weight]])
    identity = {"ops": [op.value for op in ops], "n": n, "k": k, **dict(dims), "layers": _served[weight]}
    return identity | {"hits": hit, "misses": missed, "reasons": why if why or hit else [_NOT_CALLED]}
