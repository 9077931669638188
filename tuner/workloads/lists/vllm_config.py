"""Reading shapes from vLLM's tuned config files. The name gives N, K and the dtype, and the keys give M."""

import re
from collections.abc import Iterator

from tuning_tables import InputError, Op
from tuning_tables.file_formats.engine_moe import names
from tuning_tables.file_formats.engine_moe.names import FileName
from tuning_tables.file_formats.records import whole_number
from tuning_tables.file_formats.text_files import Source, parse_json

from .entries import FP8, ExpertFile, Listed, checked, kind_of
from .tabular import MAX_JSON_BYTES

NAME = re.compile(r"N=(\d{1,10}),\s*K=(\d{1,10})\b", re.I)
CONTENT = re.compile(r'"\d+"\s*:\s*\{\s*"BLOCK_SIZE', re.I)


def read(source: Source) -> Iterator[Listed]:
    name = source.path.name
    if of_experts := names.NAME.search(name):
        yield Listed(None, file=ExpertFile(FileName.parse(of_experts)))
        return
    if not (sizes := NAME.match(name)):
        raise InputError("a vLLM config needs its name, N=...,K=...,dtype=....json, and it was renamed")
    kind = kind_in_name(name)
    if not isinstance(tiles := parse_json(source.whole(MAX_JSON_BYTES)), dict):
        raise InputError("a vLLM config must be an object with a key for each M")
    for key in tiles:
        if key != "triton_version":
            yield checked(Listed(kind, whole_number(key, "each key"), int(sizes[1]), int(sizes[2])))


def kind_in_name(name: str) -> str | None:
    kind = kind_of(found[1]) if (found := re.search(r"dtype=(\w+)", name, re.I)) else None
    if kind == FP8 and (block := re.search(r"block_shape=\[(\d+),\s*(\d+)\]", name, re.I)):
        return Op.FP8_BLOCK if block.groups() == ("128", "128") else f"blocks of {block[1]} x {block[2]}"
    return kind
