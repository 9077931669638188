"""The dense layers of this worker: building their kernels, and saying how many of them hit."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch

import dispatch

from ..runtime.routes import GUESSED
from .plans import Plan
from .products import CALLS, Weight

_NOT_CALLED = "no call has reached it"
_TORCH_ROW = "its row leaves it to the engine's kernel"


_served: Counter[Weight] = Counter()
_notes: dict[Weight, str] = {}
_left: Counter[str] = Counter()


def reset() -> None:
    for record in (CALLS, _served, _notes, _left):
        record.clear()


def serve(engine: str, plans: Iterable[Plan]) -> None:
    """Take the layers over, and build their kernels for the current card. This must come before any graph capture."""
    if "on_miss" not in dispatch.configure(rival=engine).model_fields_set:
        dispatch.configure(on_miss="guarded")
    shapes = defaultdict(set)
    for plan in plans:
        if isinstance(plan, str):
            _left[plan] += 1
            continue
        plan.attach()
        _served[plan.weight] += 1
        _notes[plan.weight] = plan.note
        shapes[plan.weight.ops, plan.out_dtype].add((plan.weight.n, plan.weight.k))
    for (ops, dtype), weights in shapes.items():
        dispatch.warmup(ops=ops, weights=weights, fp16_out=dtype == torch.float16)


def served_weights() -> list[Weight]:
    return sorted(_served)


def report(_: object = None) -> dict[str, Any]:
    """This worker's layers and calls, as plain data. The argument lets an engine pass its worker or model.

    Layers of one format and shape are counted together. A call in a CUDA graph counts once, at capture.
    """
    misses, weights = dispatch.stats().by_miss, []
    reasons = Counter(_left)
    for weight, layers in _served.items():
        hit, missed = CALLS[*weight, True], CALLS[*weight, False]
        found = [miss for miss in misses if miss.op in weight.ops and miss.weight.shape == (weight.n, weight.k)]
        guessed = sum(miss.count for miss in found if miss.reason.startswith(GUESSED))
        hit, missed = max(0, hit - guessed), missed + guessed
        why = list(dict.fromkeys([miss.reason for miss in found] or [_TORCH_ROW])) if missed else []
        why += filter(None, [_notes[weight]])
        if not hit:
            why = why or [_NOT_CALLED]
            reasons[why[0]] += layers
        identity = {"ops": [op.value for op in weight.ops], "n": weight.n, "k": weight.k}
        weights.append(identity | {"layers": layers, "hits": hit, "misses": missed, "reasons": why})
    return {
        "layers": _served.total() + _left.total(),
        "layers_hit": sum(each["layers"] for each in weights if each["hits"]),
        "hits": sum(each["hits"] for each in weights),
        "misses": sum(each["misses"] for each in weights),
        "reasons": dict(reasons),
        "weights": weights,
    }


def log_report(log: logging.Logger) -> None:
    if not (found := report())["layers"]:
        return
    lines = [
        "gemm-dispatch: {layers_hit} of {layers} dense layers hit (calls: {hits} hit, {misses} missed)".format(**found)
    ]
    for each in found["weights"]:
        if each["reasons"]:
            counts = "{layers} with N={n} K={k} (calls: {hits} hit, {misses} missed)".format(**each)
            lines.append(f"{counts}: {'; '.join(each['reasons'][:2])}")
    lines += [f"{count} left to the engine: {reason}" for reason, count in _left.items()]
    log.info("%s", "\n  ".join(lines))
