"""Building kernels before they are needed."""

import os
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from tuning_tables import Config, DeviceLimits, GemmDispatchError, InputError, Op, Problem, Row, TorchConfig, parse_op

from . import runtime
from .backends import Call, get_backend
from .control import resolve_device
from .conversion import kernels as conversions
from .cuda import driver
from .cuda.nvrtc import Program
from .library import Library
from .logs import warn_once

_Job = tuple[Config, Call, DeviceLimits]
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
) -> Warmed:
    """Build the kernels of the rows that serve `device`, and load them if it is here. No card is needed.

    `tables` (names), `ops` and `weights` (pairs of N and K) narrow the rows, and so does `model`, to its own layers.
    `fp16_out` builds the FP8 kernels for fp16 output instead of bf16.
    """
    start, now = time.monotonic(), runtime.current()
    names = {tables} if isinstance(tables, str) else set(tables)
    chosen_ops = {parse_op(op) for op in ([ops] if isinstance(ops, str) else ops)}
    shapes, layers = {(n, k) for n, k in weights}, None
    if model is not None:
        from .nn.patching import products_of

        products = list(products_of(model))
        layers = {(each.op, each.n, each.k): each.fp16_out for each in products}
        device = products[0].device if device is None and products else device
    place = resolve_device(device)
    index = now.library.index(place)
    if unknown := names - {entry.table.name for entry in index.entries}:
        raise InputError(f"no table is named {min(unknown)!r}")

    def is_wanted(row: Row) -> bool:
        if row.batch_invariant != now.settings.batch_invariant or row.op not in (chosen_ops or [row.op]):
            return False
        in_model = layers is None or row.key[:3] in layers
        return row.is_wildcard or (in_model and (row.n, row.k) in (shapes or [(row.n, row.k)]))

    serving = index.serving([*shapes, *(key[1:] for key in layers or ())])
    rows = [row for row, entry in serving if is_wanted(row) and entry.table.name in (names or [entry.table.name])]
    calls = [(row.config, _call(row, (layers or {}).get(row.key[:3], fp16_out))) for row in rows]
    jobs = _distinct((config, call, index.limits) for config, call in calls if index.limits)
    compiled = sum(not get_backend(job[0].backend).is_built(*job) for job in jobs)
    ops_used, half = {call.op for _, call in calls}, any(call.half_out for _, call in calls)
    small = _conversions(ops_used, half, index.limits) if index.limits else []
    failures = _run([*_builds(jobs, place if isinstance(place, int) else None), *(each.build for each in small)])
    return Warmed(index.device, len(jobs), compiled, failures, time.monotonic() - start)


def build_for_problems(
    library: Library, wanted: Iterable[tuple[int, tuple[Op, int, int, int]]], batch_invariant: bool
) -> None:
    """Build what these problems, each on its card, will launch under `library`.

    A call that missed never told its output's dtype, so FP8 kernels are built for both.
    """
    jobs = []
    for card, (op, m, n, k) in wanted:
        if row := library.index(card).lookup(m, n, k, op, batch_invariant).row:
            calls = (Call.dense(Problem(op, m, n, k), half_out=half) for half in {False, op.is_fp8})
            jobs += [(row.config, call, driver.card(card).limits) for call in calls]
    _run(_builds(_distinct(jobs), None))


def _conversions(ops: set[Op], half: bool, limits: DeviceLimits) -> list[Program]:
    """The small kernels that the layers of these ops run beside their products."""
    modes = {mode for op in ops for mode in conversions.modes_of(op) if mode.runs_on(limits.arch)}
    return [conversions.program(mode, half and mode < conversions.Mode.FROM_MXFP8, limits.arch) for mode in modes]


def _call(row: Row, fp16_out: bool) -> Call:
    n, k = (_ANY_EXTENT, _ANY_EXTENT) if row.is_wildcard else (row.n, row.k)
    return Call.dense(Problem(row.op, row.m_min, n, k), half_out=fp16_out and row.op.is_fp8)


def _distinct(jobs: Iterable[_Job]) -> list[_Job]:
    found: dict[Hashable, _Job] = {}
    for job in jobs:
        if not isinstance(job[0], TorchConfig) and not (backend := get_backend(job[0].backend)).space_needs_card():
            found.setdefault((job[0].backend, backend.build_key(*job)), job)
    return list(found.values())


def _builds(jobs: Sequence[_Job], card: int | None) -> list[Callable[[], None]]:
    """Large M first: those kernels take longest, and would leave the other cores idle at the end."""

    def build(job: _Job) -> None:
        binary = get_backend(job[0].backend).build(*job)
        if binary and card is not None:
            driver.load_function(binary.image, binary.entry, card)

    return [partial(build, job) for job in sorted(jobs, key=lambda job: -job[1].m)]


def _run(builds: Sequence[Callable[[], object]]) -> tuple[str, ...]:
    """The messages of those that fail."""

    def attempt(build: Callable[[], object]) -> str | None:
        try:
            build()
        except GemmDispatchError as error:
            warn_once(f"a kernel cannot be used, so its calls fall back: {error}")
            return str(error)
        return None

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # the compilers let go of the interpreter
        return tuple(filter(None, pool.map(attempt, builds)))
