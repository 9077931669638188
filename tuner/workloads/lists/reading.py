"""Telling a list's grammar, and adding its entries up."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from tuning_tables import InputError, Op
from tuning_tables.formats.records import NoHeaderError
from tuning_tables.formats.text import Source, open_source
from tuning_tables.miss_file import parse_misses
from tuning_tables.misses import Miss
from tuning_tables.table import name_from

from ..workload import Shape, Workload, distinct
from . import cublaslt_log, plain, tunableop, vllm_config
from .entries import FP8, Listed

MAX_DISTINCT = 200_000
MAX_PREAMBLE = 64 << 20
_MAX_CAUSES = 100
_MISS = re.compile(r'^\s*\{"device":.{0,999}"curable"', re.M)
_JSON_LINES = re.compile(r"\s*\{.*\}\s*\n\s*\{")


def from_file(path: Path | str, *, ops: Sequence[Op] = ()) -> Workload:
    """`ops` are given to entries that name no dtype. For those that do, they choose among the ops of that dtype."""
    with open_source(path) as source:
        return _workload(name_from(source.path.name.partition(".")[0]), _entries(source), ops)


def from_misses(
    misses: Iterable[Miss], *, ops: Sequence[Op] = (), device: str | None = None, batch_invariant: bool = False
) -> Workload:
    """With a `device`, only what a sweep there can cure: its own misses, and those of runs on the CPU."""

    def elsewhere(miss: Miss) -> str | None:
        if device is not None and miss.device not in (device, "cpu"):
            return f"missed on {miss.device}"
        if device is not None and miss.batch_invariant != batch_invariant:
            return f"needs a sweep {'with' if miss.batch_invariant else 'without'} --batch-invariant"
        return None

    return _workload("misses", (_missed(miss, elsewhere(miss)) for miss in misses), ops)


def _missed(miss: Miss, refusal: str | None = None) -> Listed:
    kind = refusal or (Op(miss.op) if miss.tunable else miss.reason[:100] or "no row could serve it")
    return Listed(kind, miss.m, miss.n, miss.k, miss.count)


def _entries(source: Source) -> Iterator[Listed]:
    head = source.head.lstrip()
    if source.is_parquet:
        return plain.read_parquet(source)
    if cublaslt_log.MARK.search(head):
        return cublaslt_log.read(source.lines())
    if head.startswith("{") and _MISS.search(head[:65536]):
        return map(_missed, parse_misses(source.lines()).misses)
    if head.startswith("{") and (vllm_config.NAME.match(source.path.name) or vllm_config.CONTENT.search(head)):
        return vllm_config.read(source)
    if re.match(r"\{|\[\s*[\[\]{]", head):
        return plain.read_json_lines(source) if _JSON_LINES.match(head) else plain.read_json(source)
    return tunableop.read(source) if tunableop.MARK.search(head[:65536]) else _table_or_late_log(source)


def _table_or_late_log(source: Source) -> Iterator[Listed]:
    """A program may print a great deal before cuBLASLt logs its first call."""
    lines = source.lines()
    try:
        yield from plain.read_delimited(lines)
    except NoHeaderError:
        read = 0
        for line in lines:
            if cublaslt_log.MARK.search(line[1]):
                yield from cublaslt_log.read(chain([line], lines))
                return
            if (read := read + len(line[1])) > MAX_PREAMBLE:
                break
        raise


def _workload(name: str, entries: Iterable[Listed], ops: Sequence[Op]) -> Workload:
    calls: Counter[tuple[str | None, int | None, int, int]] = Counter()
    skipped: Counter[str] = Counter()
    for entry in entries:
        if entry.kind is None or entry.kind == FP8 or isinstance(entry.kind, Op):
            calls[entry[:4]] += entry.calls
        else:
            cause = entry.kind if entry.kind.isprintable() else repr(entry.kind)
            skipped[cause if cause in skipped or len(skipped) < _MAX_CAUSES else "other"] += entry.calls
        if len(calls) > MAX_DISTINCT:
            raise InputError(f"more distinct shapes than the limit of {MAX_DISTINCT}")
    shapes = []
    for (kind, m, n, k), count in calls.items():
        if not (chosen := _ops_for(kind, ops)):
            skipped[f"{kind}, which --op leaves out"] += count
        shapes += [Shape(op, n, k, m, count) for op in chosen]
    if not shapes and not skipped:
        raise InputError("it lists no products")
    return Workload(name, distinct(shapes), skipped)


def _ops_for(kind: str | None, ops: Sequence[Op]) -> Sequence[Op]:
    if not ops and not isinstance(kind, Op):
        lack = "no dtype" if kind is None else "FP8 but not its scaling"
        raise InputError(f"it names {lack}, so give one with --op, such as --op {'fp8_row' if kind else 'bf16'}")
    if not ops or kind in ops:
        return [Op(str(kind))]
    return [op for op in ops if kind is None or (kind.startswith(FP8) and op.is_fp8)]
