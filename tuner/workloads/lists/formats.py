"""The formats of shape lists, and telling which one a file has."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice

from tuning_tables import InputError
from tuning_tables.formats.records import MAX_TITLE_LINES, NoHeaderError
from tuning_tables.formats.text import Line, Source
from tuning_tables.miss_file import parse_misses

from . import blas_bench, cublaslt_log, engine_log, plain, profiler, tunableop, vllm_config
from .entries import Listed, NotAListError, missed

MAX_PREAMBLE = 64 << 20
_MISS = re.compile(r'^\s*\{"device":.{0,999}"curable"', re.M)
_JSON_LINES = re.compile(r"\s*\{.*\}\s*\n\s*\{")

Reader = Callable[[Source], Iterator[Listed]]

READERS: dict[str, Reader] = {
    "csv": lambda source: plain.read_delimited(source.lines()),
    "json": plain.read_json,
    "jsonl": plain.read_json_lines,
    "parquet": plain.read_parquet,
    "tunableop": tunableop.read,
    "hipblaslt": blas_bench.read,
    "cublaslt-log": lambda source: cublaslt_log.read(source.lines()),
    "profiler": profiler.read,
    "vllm-config": vllm_config.read,
    "engine-log": lambda source: engine_log.read(source.lines()),
    "misses": lambda source: map(missed, parse_misses(source.lines()).misses),
}


def reader_for(format: str | None) -> Reader:
    """Without a format, the reader tells it from the content."""
    if format is None:
        return lambda source: READERS.get(_guess(source), _table_or_log)(source)
    if (reader := READERS.get(format.strip().lower())) is None:
        raise InputError(f"unknown format {format[:40]!r}; choose from {', '.join(READERS)}")
    return reader


def _guess(source: Source) -> str:
    head = source.head.lstrip()
    start = head[:65536]
    if source.is_parquet:
        return "parquet"
    if head.startswith("{") and profiler.MARK.search(head):
        return "profiler"
    if cublaslt_log.MARK.search(head):
        return "cublaslt-log"
    if head.startswith("{") and _MISS.search(start):
        return "misses"
    if head.startswith("{") and (vllm_config.NAME.match(source.path.name) or vllm_config.CONTENT.search(head)):
        return "vllm-config"
    if re.match(r"\{|\[\s*[\[\]{]", head):
        return "jsonl" if _JSON_LINES.match(head) else "json"
    if tunableop.MARK.search(start):
        return "tunableop"
    return "hipblaslt" if blas_bench.MARK.search(start) else ""


def _table_or_log(source: Source) -> Iterator[Listed]:
    """A program may print a great deal before the first line that is for us."""
    lines = source.lines()
    start = list(islice(lines, MAX_TITLE_LINES))
    try:
        yield from plain.read_delimited(chain(start, lines))
    except NoHeaderError as error:
        read, started = 0, list[Line]()
        for line in (everything := chain(start, lines)):
            for log in (cublaslt_log, engine_log):
                if log.MARK.search(line[1]):
                    yield from log.read(chain(started, [line], everything))
                    return
            started = [line] if engine_log.started(line[1]) else started
            if (read := read + len(line[1])) > MAX_PREAMBLE:
                break
        raise NotAListError(str(error)) from None
