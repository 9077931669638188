"""The events of a Chrome trace, read as a stream. Memory does not grow with the file."""

from collections.abc import Callable, Iterator
from typing import Any

from tuning_tables import InputError
from tuning_tables.file_formats.text_files import Source

MAX_BYTES = 1 << 30
MAX_EVENT_BYTES = 16 << 20
MAX_NESTING = 100
_OPENING, _CLOSING = ("start_map", "start_array"), ("end_map", "end_array")

_Token = tuple[str, Any]


class _LimitedStream:
    """The source as the bytes that ijson reads, within the limits for a trace and for one event."""

    def __init__(self, source: Source) -> None:
        self._head, self._rest = source.head, source.rest
        self._total = self.since_event = 0
        _check_size(source.path.stat().st_size)

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        data, self._head = (self._head or self._rest.read(size)).encode(), ""
        self._total += len(data)
        self.since_event += len(data)
        _check_size(self._total)
        if self.since_event > MAX_EVENT_BYTES:
            raise InputError(f"an event is larger than the limit of {MAX_EVENT_BYTES >> 20} MB")
        return data


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"larger than the limit of {MAX_BYTES >> 20} MB for a trace; profile fewer steps")


def events(source: Source, is_wanted: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
    """Yield each event whose name is wanted. The trace is a list of events, or an object that holds such a list."""
    import ijson

    stream = _LimitedStream(source)
    event_depth = 1 if source.head.lstrip().startswith("[") else 2
    depth, wanted, key, tokens = 0, False, None, list[_Token]()
    try:
        for token in ijson.basic_parse(stream):
            kind = token[0]
            tokens.append(token)
            if kind == "map_key":
                key = token[1]
            elif kind in _OPENING:
                if (depth := depth + 1) > MAX_NESTING:
                    raise InputError(f"more levels of nesting than the limit of {MAX_NESTING}")
            elif kind in _CLOSING:
                depth -= 1
            elif key == "name" and kind == "string" and depth == event_depth + 1:
                wanted = is_wanted(token[1])
            if depth <= event_depth:
                if wanted and kind == "end_map":
                    builder = ijson.ObjectBuilder()
                    for each in tokens:
                        builder.event(*each)
                    yield builder.value
                wanted, tokens, stream.since_event = False, [], 0
    except InputError:
        raise
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        cause = " ".join(str(error).partition("(right here)")[0].split())[:200]  # with the text around the fault
        raise InputError(f"not valid JSON, as when a trace is cut short: {cause}") from None
