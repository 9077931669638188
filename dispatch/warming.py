"""`dispatch.warmup`. A module of that name would hide the function."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tuning_tables import DeviceLimits, InputError, Op, Problem, Row, WeightKey, parse_op
from tuning_tables.buckets import STANDARD_EDGES
from tuning_tables.families import Routing
from tuning_tables.keys import dims_of, engine_of, is_chained
from tuning_tables.neighbours import GUESSED_MS
from tuning_tables.ops import gated_op

from . import runtime
from .backends import Call, best_guess
from .backends.activations import Activation, parse_activation
from .backends.building import Job, build_all, distinct
from .cuda.nvrtc import Program
from .formats.mx import kernel as conversions
from .runtime.control import resolve_device

_ANY_EXTENT = 4096


@dataclass(frozen=True)
class Warmed:
    device: str
    kernels: int
    compiled: int
    """How many of them were not in the cache."""
    failures: tuple[str, ...]
    seconds: float


def warmup(
    model: Any = None,
    *,
    device: Any = None,
    tables: Sequence[str] | str = (),
    ops: Sequence[str] | str = (),
    weights: Iterable[tuple[int, int]] = (),
    fp16_out: bool = False,
    experts: int | None = None,
    top_k: int | None = None,
    global_experts: int | None = None,
    activation: str | None = "silu",
) -> Warmed:
    """Build the kernels of the rows that serve `device`, and load them if it is here. No GPU is needed.

    `tables` (names), `ops` and `weights` (pairs of N and K) narrow the rows, and so does `model`, to its own layers.
    `fp16_out` builds the FP8 kernels for fp16 output instead of bf16. `experts`, `top_k` and `global_experts` narrow
    the rows to such layers of experts. Their kernels and those of gated ops are built for `activation`, or left out if
    that is None. A `model`'s gated MLPs are built for their own activations.
    """
    start, now = time.monotonic(), runtime.current()
    invariant = now.settings.batch_invariant
    names = {tables} if isinstance(tables, str) else set(tables)
    chosen_ops = {parse_op(op) for op in ([ops] if isinstance(ops, str) else ops)}
    if now.may_fuse:
        chosen_ops |= set(filter(None, map(gated_op, chosen_ops)))
    routing = set(dims_of({"experts": experts, "top_k": top_k, "global_experts": global_experts}))
    activations = set() if activation is None else {parse_activation(activation)}
    model_activations: dict[WeightKey, set[Activation]] = {}
    shapes, layers = {(n, k) for n, k in weights}, None
    if model is not None:
        from .nn.gated_mlp import fused_forwards
        from .nn.patching import products_of

        products = list(products_of(model))
        layers = {each.weight._replace(batch_invariant=invariant): each.fp16_out for each in products}
        for mlp in fused_forwards(model):
            if key := mlp.weight:
                layers[key] = products[0].fp16_out
                model_activations.setdefault(key, set()).add(mlp.activation)
        device = products[0].device if device is None and products else device
    place = resolve_device(device)
    index = now.library.index(place)
    if unknown := names - {entry.table.name for entry in index.entries}:
        raise InputError(f"no table is named {min(unknown)!r}")

    def is_wanted(row: Row) -> bool:
        if row.batch_invariant != invariant or row.op not in (chosen_ops or [row.op]) or engine_of(row.dims):
            return False
        if is_chained(row.dims) and not now.may_fuse:
            return False
        if routing and not (row.op.has_experts and routing <= Routing.of(row.key.dims)._asdict().items()):
            return False
        in_model = layers is None or row.weight in layers
        return row.is_wildcard or (in_model and row.key.shape in (shapes or [row.key.shape]))

    serving = index.serving([*shapes, *(key.shape for key in layers or ())])
    rows = [row for row, entry in serving if is_wanted(row) and entry.table.name in (names or [entry.table.name])]
    calls = [(row.config, call) for row in rows for call in _calls(row, (layers or {}).get(row.weight, fp16_out))]
    if now.settings.on_miss == "guarded" and index.limits:
        for weight in (WeightKey(op, n, k, invariant) for op in chosen_ops for n, k in shapes):
            for problem in (Problem.of(weight, m) for m in GUESSED_MS):
                wanted = now.guess_at(index, weight, problem.m, index.decide(weight, problem.m))
                if wanted and (guess := best_guess(problem, index.limits)):
                    calls.append((guess, Call.contiguous(problem, half_out=fp16_out)))
    calls = [
        (config, each)
        for config, call in calls
        for each in _with_activations(call, model_activations.get(call.problem.weight, activations))
    ]
    jobs = distinct(
        Job(config, form, index.limits) for config, call in calls for form in now.forms(call) if index.limits
    )
    compiled = sum(not job.is_built for job in jobs)
    ops_used, half = {call.op for _, call in calls if not call.op.has_experts}, any(call.half_out for _, call in calls)
    small = _conversions(ops_used, half, index.limits) if index.limits else []
    failures = build_all(jobs, place if isinstance(place, int) else None, [each.build for each in small])
    return Warmed(index.device, len(jobs), compiled, failures, time.monotonic() - start)


def _conversions(ops: set[Op], half: bool, limits: DeviceLimits) -> list[Program]:
    """The small kernels that the layers of these ops run beside their products."""
    modes = {mode for op in ops for mode in conversions.modes_of(op) if mode.runs_on(limits.arch)}
    return [conversions.program(mode, half and mode < conversions.Mode.FROM_MXFP8, limits.arch) for mode in modes]


def _with_activations(call: Call, activations: set[Activation]) -> list[Call]:
    """Return one call for each activation, if the op's kernel applies one. Any other call is returned as it is."""
    return [call._replace(activation=each) for each in activations] if call.op.is_moe or call.op.is_gated else [call]


def _calls(row: Row, fp16_out: bool) -> list[Call]:
    weight = row.weight._replace(n=_ANY_EXTENT, k=_ANY_EXTENT) if row.is_wildcard else row.weight
    call = Call.contiguous(Problem.of(weight, row.m_min), half_out=fp16_out)
    if row.op.is_lora:  # the kernels for many tokens may be others
        return [call, call._replace(m=row.bucket.m or max(row.m_min, STANDARD_EDGES[-1]))]
    return [call._replace(wide_ids=wide) for wide in (False, True)] if row.op.is_moe else [call]
