"""Reading an engine's MoE config file as rows, from which a search can start."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from pydantic import ValidationError

from ...buckets import Bucket
from ...configs.engine_moe import ENGINE_CONFIGS, ENTRY_NAMES
from ...devices import device_slug, known_limits
from ...errors import InputError
from ...keys import WeightKey, engine_of
from ...ops import MAX_DIMENSION, Op
from ...rows import Origin, Row
from ...table import Table
from ..records import whole_number
from ..text_files import Source, open_source, parse_json
from .names import NAME, FileName

MAX_BYTES, MAX_KEYS = 1 << 20, 1000
_CONTENT = re.compile(r'"\s*\d+\s*"\s*:\s*\{[^{}]{0,999}?"BLOCK_SIZE', re.I)
_FOLDER = re.compile(r"triton_(\d{1,4}_\d{1,4}_\d{1,4})")
_SPELLINGS = {name.lower(): name for name in ENTRY_NAMES}
_TILE_NAMES = ENTRY_NAMES[:4]
_NO_EFFECT = {"split_k", "num_ctas"}

LayerFinder = Callable[[FileName], WeightKey]
"""A function that returns the whole key, with its engine, of the layer that a name stands for, or raises."""
_Entries = dict[int, dict[str, Any]]


def is_engine_file(source: Source) -> bool:
    named = NAME.search(source.path.name)
    return bool(named or (source.head.lstrip().startswith("{") and _CONTENT.search(source.head[:4096])))


def read_engine_file(source: Source, find_layer: LayerFinder | None, device: str | None) -> Table:
    """Return the table in a file, or pair of files. Each M gets the config of the nearest key, as in the engine."""
    if not (found := NAME.search(source.path.name)):
        raise InputError("an engine's config for experts needs its own name, E=...,N=...,device_name=....json")
    name, folder = FileName.parse(found), _FOLDER.fullmatch(source.path.absolute().parent.name)
    if not name.ops:
        raise InputError("no op of ours has the number format in its name")
    if find_layer is None:
        raise InputError("its name has neither the hidden size nor top-k; add --model")
    entries, triton = _parse(source, name.down)
    key = find_layer(name._replace(engine=name.engine or ("sglang" if folder else "vllm" if triton else None)))
    kind, op = ENGINE_CONFIGS[str(engine_of(key.dims))], Op(key.op)
    up = down = entries
    partner = source.path.with_name(str(name._replace(engine=kind.engine, down=not name.down)))
    if name.down and not partner.is_file():
        raise InputError(f"it is for the second GEMM only, and {partner.name} is not beside it")
    if partner.is_file():
        with open_source(partner) as other:
            up, down = (_parse(other, False)[0], entries) if name.down else (entries, _parse(other, True)[0])
    gpu_name = name.device_name.replace("_", " ")
    triton = folder[1].replace("_", ".") if folder else triton
    try:
        versions = {"triton": triton} if triton else {}
        origin = Origin(card=gpu_name, versions=versions, source=f"{kind.engine}'s file {name}"[:200])
    except ValidationError:
        raise InputError("its triton_version or the name of its GPU is not plain text") from None
    rows: list[Row] = []
    for bucket in _ranges([up, down]):
        first = _nearest(up, bucket.m_min)
        try:
            config = kind.of_entries(first, _completed(_nearest(down, bucket.m_min), first), op)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"the entry for M={bucket}: {fault['loc'][0]}: {fault['msg']}") from None
        if rows and rows[-1].config == config:
            bucket = Bucket(rows.pop().m_min, bucket.m)
        rows.append(Row.of(key, bucket, config, origin=origin))
    slug = device or device_slug(gpu_name)
    return Table(f"{kind.engine}_moe_files", slug, known_limits(slug), tuple(rows), opt_in=True)


def _parse(source: Source, is_down: bool) -> tuple[_Entries, Any]:
    """Return a file's entries in their order, and the version of Triton that the file names."""
    stored = parse_json(source.whole(MAX_BYTES))
    triton = stored.pop("triton_version", None) if isinstance(stored, dict) else None
    if not isinstance(stored, dict) or not stored or not all(isinstance(each, dict) for each in stored.values()):
        raise InputError("it must be an object that has an object for each M")
    if len(stored) > MAX_KEYS:
        raise InputError(f"more keys than the limit of {MAX_KEYS}")
    entries = {whole_number(key, "each key"): _entry(key, entry, is_down) for key, entry in stored.items()}
    if not 0 <= min(entries) <= max(entries) <= MAX_DIMENSION:
        raise InputError(f"each key must be 0 to {MAX_DIMENSION}")
    return entries, triton


def _entry(key: str, stored: dict[str, Any], is_down: bool) -> dict[str, Any]:
    entry = {}
    for written, value in stored.items():
        if name := _SPELLINGS.get(written.strip().lower()):
            entry[name] = value if isinstance(value, bool) else whole_number(value, f"{name} of M={key[:20]}")
        elif written.strip().lower() not in _NO_EFFECT or str(value) != "1":
            raise InputError(f"M={key[:20]} sets {written[:40]!r}, which is not among {', '.join(ENTRY_NAMES)}")
    if not is_down and (missing := [name for name in _TILE_NAMES if name not in entry]):
        raise InputError(f"M={key[:20]} has no {missing[0]}")
    return entry


def _completed(down: dict[str, Any], up: dict[str, Any]) -> dict[str, Any]:
    """Return a `_down` entry with the first GEMM's value for each tile size that it lacks.

    One with no tile size at all only sets USE_TMA, so it takes Triton's options from the first GEMM too.
    """
    names = _TILE_NAMES if down.keys() & {*_TILE_NAMES} else up.keys() - {"USE_TMA"}
    return {name: up[name] for name in names} | down


def _nearest(entries: _Entries, m: int) -> dict[str, Any]:
    """Return the entry whose key is nearest to `m`. Of two that are equally near, the first in the file wins."""
    return entries[min(entries, key=lambda key: abs(key - m))]


def _ranges(files: Sequence[_Entries]) -> list[Bucket]:
    """Return the ranges of M within which no file's nearest key changes."""
    middles = {(low + high) // 2 for entries in files for low, high in pairwise(sorted(entries))}
    starts = sorted({1, *(m for middle in middles for m in (middle, middle + 1) if m > 1)})
    return [Bucket(start, end and end - 1) for start, end in zip(starts, [*starts[1:], None], strict=True)]
