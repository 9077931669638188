"""The miss file: one JSON object to a line, each with a count. Any number of processes may append to it."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from .codec import explain
from .errors import InputError
from .file_formats.text_files import Line, bad_line, open_source
from .files import naming
from .misses import Miss, ranked

MAX_FILE_BYTES = 256 << 20
_BEFORE_RECORD = re.compile(r'(?<=.)(?=\{"device":)')


class MissLog(NamedTuple):
    """The contents of a miss file."""

    misses: list[Miss]
    """The misses, added up by key, costliest first."""
    torn: int = 0
    """How many lines a killed writer left unfinished."""


def append_misses(path: Path, misses: Iterable[Miss]) -> bool:
    """Append misses in one write, which no other writer's can interrupt. Return False if the file is full."""
    text = "".join(json.dumps(miss.to_json()) + "\n" for miss in misses).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        size = os.fstat(descriptor).st_size
        if size + len(text) > MAX_FILE_BYTES:
            return False
        after_torn_line = size and os.pread(descriptor, 1, size - 1) != b"\n"
        with naming(path):
            os.write(descriptor, b"\n" + text if after_torn_line else text)
    finally:
        os.close(descriptor)
    return True


def read_misses(path: Path | str) -> MissLog:
    if os.path.isfile(path) and not os.path.getsize(path):
        return MissLog([])
    with open_source(path) as source:
        return parse_misses(source.lines())


def parse_misses(lines: Iterable[Line]) -> MissLog:
    """Parse the lines of a miss file. An unfinished record is counted as torn, and any other fault raises."""
    torn = 0

    def each() -> Iterator[Miss]:
        nonlocal torn
        for line in lines:
            # A crash may leave zeros, and another writer may append straight after an unfinished record.
            if (text := line[1].replace("\0", "").strip()).startswith("#"):
                continue
            for record in _BEFORE_RECORD.split(text):
                try:
                    yield Miss.model_validate_json(record)
                except (ValidationError, InputError) as error:
                    if not '{"device'.startswith(record[:8]) or record.endswith("}"):
                        cause = explain(error) if isinstance(error, ValidationError) else error
                        raise bad_line(line, f"not a miss record ({cause})") from None
                    torn += 1

    return MissLog(ranked(each()), torn)
