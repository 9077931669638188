"""Reading shape lists, and adding their entries up."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tuning_tables import InputError, Op
from tuning_tables.file_formats.text_files import open_source
from tuning_tables.files import expanded
from tuning_tables.keys import Dims, WeightKey
from tuning_tables.misses import Miss
from tuning_tables.ops import dims_fault
from tuning_tables.table import name_from
from tuning_tables.workload import Shape, Workload, distinct, ops_to_tune

from ..expert_files import MoeLayerFinder
from .entries import ExpertFile, Listed, NotAListError, checked, is_tunable, missed
from .formats import reader_for

MAX_DISTINCT = 200_000
MAX_FILES = 10_000
_MAX_CAUSES = 100


def from_file(
    path: Path | str,
    *,
    ops: Sequence[Op] = (),
    format: str | None = None,
    model: str | None = None,
    engine: str | None = None,
) -> Workload:
    """Return the workload of one shape list.

    `ops` are given to entries that name no dtype. For entries that do, they choose among the ops of that dtype. `model`
    and `engine` complete the names of an engine's MoE config files.
    """
    read, layers = reader_for(format), MoeLayerFinder(engine, ops)
    with open_source(path) as source:
        entries = (_layer(entry.file, layers, model) if entry.file else entry for entry in read(source))
        workload = _workload(name_from(source.path.name.partition(".")[0]), entries, ops)
    return replace(workload, notes=tuple(f"{path}: {text}" for text in dict.fromkeys(workload.notes)))


def from_files(paths: Sequence[Path | str], **options: Any) -> Workload:
    """Return the sum of these files and folders, under the first one's name. Other files in a folder get a note.

    `options` are those of `from_file`.
    """
    read: Callable[[Path], Workload] = partial(from_file, **options)
    parts, seen = [], set[Path]()
    for path in (expanded(each) for each in paths):
        found = _in_folder(path, seen, read) if path.is_dir() else None
        if found or path.resolve() not in seen:
            parts.append(found or read(path))
        seen.add(path.resolve())
    return _sum(parts[0].name, parts)


def _layer(file: ExpertFile, layers: MoeLayerFinder, model: str | None) -> Listed:
    if not file.name.ops:
        return Listed("a config for experts in a number format that we do not tune")
    if not (known := model or file.model):
        return Listed("a config for experts, whose name has neither K nor top-k; add --model")
    try:
        key, doubts = layers.find(file.name, known, file.counts)
    except InputError as error:
        if model:
            raise
        return Listed(f"a config for experts, which needs --model: {error}")
    doubt = ". ".join([f"the experts' sizes are those of {known!r}, which it names"] * (not model) + doubts)
    return checked(Listed(Op(key.op), None, key.n, key.k, doubt=doubt, dims=key.dims))


def _in_folder(folder: Path, seen: set[Path], read: Callable[[Path], Workload]) -> Workload:
    files = sorted(islice(_files_under(folder), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise InputError(f"{folder}: more files than the limit of {MAX_FILES}")
    parts, others = [], []
    for file in files:
        try:
            if not file.stat().st_size:
                raise NotAListError
            parts.append(Workload("", ()) if file.resolve() in seen else read(file))
        except NotAListError:
            others.append(f"{file} lists no GEMMs, and is left out")
        seen.add(file.resolve())
    if not parts:
        raise InputError(f"{folder}: the folder has no shape list. For a model's folder, use --model")
    return _sum(name_from(folder.resolve().name), [*parts, Workload("", (), notes=tuple(others))])


def _files_under(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from _files_under(path) if path.is_dir() and not path.is_symlink() else [path] * path.is_file()


def _sum(name: str, parts: Sequence[Workload]) -> Workload:
    shapes = distinct(shape for part in parts for shape in part.shapes)
    if len(shapes) > MAX_DISTINCT and len(parts) > 1:
        raise InputError(f"more distinct shapes than the limit of {MAX_DISTINCT}")
    skipped = sum((Counter(part.skipped) for part in parts), Counter[str]())
    return Workload(name, shapes, skipped, tuple(text for part in parts for text in part.notes))


def from_misses(
    misses: Iterable[Miss], *, ops: Sequence[Op] = (), device: str | None = None, batch_invariant: bool = False
) -> Workload:
    """Return the workload of these misses. With a `device`, keep only its own misses and those of runs on the CPU.

    A gated miss brings its plain GEMM with it, unless `ops` chooses the ops.
    """

    def elsewhere(miss: Miss) -> str | None:
        if device is not None and miss.device not in (device, "cpu"):
            return f"missed on {miss.device}"
        if device is not None and miss.batch_invariant != batch_invariant:
            return f"needs a sweep {'with' if miss.batch_invariant else 'without'} --batch-invariant"
        return None

    workload = _workload("misses", (missed(miss, elsewhere(miss)) for miss in misses), ops)
    if ops:
        return workload
    needed = (replace(shape, op=op) for shape in workload.shapes for op in ops_to_tune(shape.op))
    return replace(workload, shapes=distinct(needed))


def _workload(name: str, entries: Iterable[Listed], ops: Sequence[Op]) -> Workload:
    calls: Counter[tuple[str | None, int | None, int, int, Dims]] = Counter()
    skipped: Counter[str] = Counter()
    notes: dict[str, None] = {}
    for entry in entries:
        if entry.doubt and len(notes) < _MAX_CAUSES:
            notes[entry.doubt] = None
        if entry.kind is None or is_tunable(entry.kind):
            calls[*entry[:4], entry.dims] += entry.calls
        else:
            cause = entry.kind if entry.kind.isprintable() else repr(entry.kind)
            skipped[cause if cause in skipped or len(skipped) < _MAX_CAUSES else "other"] += entry.calls
        if len(calls) > MAX_DISTINCT:
            raise InputError(f"more distinct shapes than the limit of {MAX_DISTINCT}")
    shapes = []
    for (kind, m, n, k, dims), count in calls.items():
        if not (chosen := _ops_for(kind, ops, WeightKey("", n, k, dims=dims))):
            skipped[f"{kind}, which --op leaves out"] += count
        for op in chosen:
            shape = Shape(op, n, k, m, count, **{name: value for name, value in dims if name in op.dimensions})
            # A fused op may still get its dimensions from options, such as --loras.
            if not op.family.fuses and (fault := dims_fault(op, shape.weight.dims)):
                skipped[f"{fault}; a list gives them in columns of those names"] += count
            else:
                shapes.append(shape)
    if not shapes and not skipped:
        raise NotAListError("it lists no GEMMs")
    return Workload(name, distinct(shapes), skipped, tuple(notes))


def _ops_for(kind: str | None, ops: Sequence[Op], weight: WeightKey) -> Sequence[Op]:
    """Return the ops to tune an entry in: its own, or those of --op that suit its kind."""
    if not ops and not isinstance(kind, Op):
        lack = "no dtype" if kind is None else "FP8 but not its scaling"
        examples = (Op.MOE_BF16, Op.MOE_FP8_BLOCK) if "top_k" in dict(weight.dims) else (Op.BF16, Op.FP8_ROW)
        advice = f"correct that entry, or give one with --op, such as --op {examples[bool(kind)]}"
        raise InputError(f"it names {lack} for{weight}; {advice}")
    if not ops or kind in ops:
        return [Op(str(kind))]
    if isinstance(kind, Op):  # other scales, but never another call
        return [op for op in ops if kind.is_fp8 and op.is_fp8 and op.family is kind.family]
    return [op for op in ops if kind is None or (op.is_fp8 and (op is op.dense or op.family.fuses))]
