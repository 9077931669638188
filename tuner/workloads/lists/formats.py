"""The formats of shape lists, and telling which one a file has."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice

from tuning_tables import InputError
from tuning_tables.file_formats.records import MAX_TITLE_LINES, NoHeaderError
from tuning_tables.file_formats.text_files import Line, LongLineError, Source, within_limit
from tuning_tables.miss_file import parse_misses

from . import blas_bench, cublaslt_log, engine_log, json_log, profiler, tabular, tunableop, vllm_config
from .entries import Listed, NotAListError, missed

MAX_PREAMBLE = 1 << 30
_MAX_BINARY_PREAMBLE = 16 << 20
_MISS = re.compile(r'^\s*\{"device":.{0,999}"curable"', re.M)
_JSON_LINES = re.compile(r"\s*\{.*\}\s*\n\s*\{")

Reader = Callable[[Source], Iterator[Listed]]

READERS: dict[str, Reader] = {
    "csv": lambda source: tabular.read_delimited(source.lines()),
    "json": tabular.read_json,
    "jsonl": tabular.read_json_lines,
    "parquet": tabular.read_parquet,
    "tunableop": tunableop.read,
    "hipblaslt": blas_bench.read,
    "cublaslt-log": lambda source: cublaslt_log.read(json_log.unwrapped(source.log_lines())),
    "profiler": profiler.read,
    "vllm-config": vllm_config.read,
    "engine-log": lambda source: engine_log.read(json_log.unwrapped(source.log_lines())),
    "misses": lambda source: map(missed, parse_misses(source.lines()).misses),
}


def reader_for(format: str | None) -> Reader:
    """Return the reader of a format. With None, return a reader that detects the format from the content."""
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
    if json_log.message_of(head.partition("\n")[0]) is not None:
        return ""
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
    """Read a file as delimited text, or else as a log, which may have much other output before its first GEMM."""
    lines = json_log.unwrapped(source.log_lines())
    start = list(islice(lines, MAX_TITLE_LINES))
    is_table = False
    try:
        for entry in tabular.read_delimited(within_limit(chain(start, lines))):
            is_table = True
            yield entry
    except (NoHeaderError, LongLineError) as error:
        if is_table:
            raise
        yield from _log(chain(start, lines), str(error), _MAX_BINARY_PREAMBLE if "\0" in source.head else MAX_PREAMBLE)


def _log(lines: Iterator[Line], fault: str, limit: int) -> Iterator[Listed]:
    """Read the log of whichever kind first shows itself. `fault` says why the file is no table."""
    read, startup = 0, engine_log.Startup()
    for line in lines:
        if "device_name=" in line[1] and engine_log.MARK.search(line[1]):
            return engine_log.read(chain([line], lines), startup)
        if cublaslt_log.MARK.search(line[1]):
            return cublaslt_log.read(chain([line], lines))
        startup = startup.after(line[1])
        if (read := read + len(line[1])) > limit:
            advice = "for a log with more before its first GEMM, add --format engine-log or cublaslt-log"
            raise NotAListError(f"no shape within the limit of {limit >> 20} MB; {advice}")
    if startup.engine:
        raise NotAListError(f"this log of {startup.engine} has no warning of a missing config file; use --model")
    raise NotAListError(fault)
