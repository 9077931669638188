"""`dispatch.warmup`, which builds kernels before their first call. A module of that name would hide the function."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tuning_tables import Bucket, InputError, Problem, Row, WeightKey, parse_op, policy
from tuning_tables.families import Routing
from tuning_tables.keys import dims_of
from tuning_tables.ops import gated_op

from . import runtime
from .backends import Call, best_guess
from .backends.activations import Activation, parse_activation
from .backends.building import Job, build_all, distinct
from .backends.families import calls_of
from .runtime.control import resolve_device

_ANY_EXTENT = 4096
"""The N and K at which a wildcard row is built. Its binary does not depend on them."""


@dataclass(frozen=True)
class Warmed:
    """What one `warmup` built."""

    device: str
    kernels: int
    compiled: int
    """How many of the kernels were not yet in the cache."""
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
    family_args: Any = None,
) -> Warmed:
    """Build the kernels of the rows that serve `device`, and load them if it is here. No GPU is needed.

    `tables` (names), `ops` and `weights` (pairs of N and K) narrow the rows, and so does `model`, to its own layers.
    `fp16_out` builds the FP8 kernels for fp16 output instead of bf16. `experts`, `top_k` and `global_experts` narrow
    the rows to such layers of experts. Their kernels and those of gated ops are built for `activation`, or left out if
    that is None. A `model`'s gated MLPs are built for their own activations. `family_args` is for the engines'
    plugins, and replaces the default `Call.family_args` of the chosen rows.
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
        from .nn.patching import patched_layers

        patched = list(patched_layers(model))
        layers = {each.weight._replace(batch_invariant=invariant): each.fp16_out for each in patched}
        for mlp in fused_forwards(model):
            if key := mlp.weight:
                layers[key] = patched[0].fp16_out
                model_activations.setdefault(key, set()).add(mlp.activation)
        device = patched[0].device if device is None and patched else device
    place = resolve_device(device)
    index = now.library.index(place)
    if unknown := names - {entry.table.name for entry in index.entries}:
        raise InputError(f"no table is named {min(unknown)!r}")

    def is_wanted(row: Row, table: str) -> bool:
        if row.op not in (chosen_ops or [row.op]) or table not in (names or [table]):
            return False
        if routing and not (row.op.family.takes("experts") and routing <= Routing.of(row.dims)._asdict().items()):
            return False
        in_model = layers is None or row.weight in layers
        return row.is_wildcard or (in_model and row.key.shape in (shapes or [row.key.shape]))

    all_shapes = [*shapes, *(key.shape for key in layers or ())]
    wanted = [  # each config to build, with its default call and the range of M that it serves
        (row.config, _call_of(row, (layers or {}).get(row.weight, fp16_out)), row.bucket)
        for row, entry in policy.rows_to_build(index, all_shapes, chained=now.may_fuse, batch_invariant=invariant)
        if is_wanted(row, entry.table.name)
    ]
    jobs: list[Job] = []
    helpers: dict[str, Callable[[], object]] = {}
    if limits := index.limits:
        for weight in (WeightKey(op, n, k, invariant) for op in chosen_ops for n, k in shapes):
            for m in policy.guesses_to_build(index, weight, now.settings.on_miss):
                if guess := best_guess(problem := Problem.of(weight, m), limits):
                    wanted.append((guess, Call.contiguous(problem, half_out=fp16_out), Bucket(m, m)))
        for config, default, bucket in wanted:
            default = default._replace(family_args=family_args or default.family_args)
            family = calls_of(default.op.family)
            gates = model_activations.get(default.problem.weight, activations)
            for call in family.warmup_calls(default, bucket, gates):
                jobs += [Job(config, form, limits) for form in now.forms(call)]
                helpers |= {each.key: each.build for each in family.helper_kernels(call, limits.arch)}
    jobs = distinct(jobs)
    compiled = sum(not job.is_built for job in jobs)
    failures = build_all(jobs, place if isinstance(place, int) else None, list(helpers.values()))
    return Warmed(index.device, len(jobs), compiled, failures, time.monotonic() - start)


def _call_of(row: Row, fp16_out: bool) -> Call:
    """Return the default call for the smallest M of a row."""
    weight = row.weight._replace(n=_ANY_EXTENT, k=_ANY_EXTENT) if row.is_wildcard else row.weight
    return Call.contiguous(Problem.of(weight, row.m_min), half_out=fp16_out)
