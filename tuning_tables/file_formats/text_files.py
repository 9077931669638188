"""Opening files as people save them: compressed, with a byte-order mark, in UTF-16, with any line ending."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..files import expanded

MAX_LINE = 1 << 20
_HEAD = 1 << 20
_PARQUET = b"PAR1"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

Line = tuple[int, str]
"""A line's number, and its text with its ending."""


class LongLineError(InputError):
    """A line is longer than any table's."""


class Source(NamedTuple):
    """An open file. `head` is its start, from which to tell its format. `lines` or `whole` can read it once."""

    path: Path
    head: str
    rest: io.TextIOBase

    @property
    def is_parquet(self) -> bool:
        return self.head.startswith(_PARQUET.decode())

    def lines(self) -> Iterator[Line]:
        """Yield each line that is not blank. A line past `MAX_LINE` raises."""
        return within_limit(self.log_lines())

    def log_lines(self) -> Iterator[Line]:
        """Yield each line that is not blank. A line past `MAX_LINE` comes in pieces, which all have its number."""
        start, number = io.StringIO(self.head + self.rest.readline(MAX_LINE + 1)), 1
        for line in chain(start, iter(lambda: self.rest.readline(MAX_LINE + 1), "")):
            if not line.isspace() or len(line) > MAX_LINE:
                yield number, line
            number += line.endswith("\n")

    def whole(self, limit: int) -> str:
        """Return the whole text, or raise if it is longer than `limit`."""
        text = self.head + self.rest.read(limit)
        if len(text) > limit:
            raise InputError(f"larger than the limit of {limit >> 20} MB for its format")
        return text


def within_limit(lines: Iterable[Line]) -> Iterator[Line]:
    """Pass the lines on, and refuse one that is too long."""
    for line in lines:
        if len(line[1]) > MAX_LINE:
            raise LongLineError(f"line {line[0]} is longer than the limit of {MAX_LINE >> 20} MB")
        yield line


@contextmanager
def open_source(path: Path | str) -> Iterator[Source]:
    """Open a file as text. Any fault while it is open becomes an InputError that names the file."""
    try:
        with faults_at(path), ExitStack() as stack:
            raw: Any = stack.enter_context(open(expanded(path), "rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.open(raw))
            start = raw.peek(4)[:4]
            if start in _WORKBOOKS:
                raise InputError("it is a workbook or an archive; save it as CSV")
            text = stack.enter_context(io.TextIOWrapper(raw, json.detect_encoding(start), errors="replace"))
            head = text.read(_HEAD).lstrip("\ufeff")
            if not head.strip():
                raise InputError("the file is empty")
            yield Source(expanded(path), head, text)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def bad_line(line: Line, cause: str) -> InputError:
    return InputError(f"line {line[0]}: {cause}: {line[1].strip()[:120]!r}")


@contextmanager
def faults_at(place: object) -> Iterator[None]:
    """Put `place`, such as a file or a line, in front of the message of any InputError."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None


def parse_json(text: str) -> Any:
    """Return the value of a JSON text, or raise InputError."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}") from None
