"""Logs with a JSON object for each line, as Docker, journald and structured loggers write them."""

import json
from collections.abc import Iterable, Iterator

from tuning_tables.file_formats.text_files import MAX_LINE, Line

_TEXT_FIELDS = ("log", "message", "MESSAGE", "msg", "textPayload")


def message_of(line: str) -> str | None:
    """Return the text that a program printed, or None if the line is no record of such a log."""
    if not line.startswith("{"):
        return None
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    field = next((name for name in _TEXT_FIELDS if isinstance(record.get(name), str)), None)
    if field is None or {"n", "k"} <= {name.lower() for name in record}:
        return None
    return str(record[field]) + "\n" * (field != "log" or "stream" not in record)  # only Docker keeps the line's ending


def unwrapped(lines: Iterable[Line]) -> Iterator[Line]:
    """Yield the printed lines. Docker cuts a long one into several records. Other lines pass unchanged."""
    number, pending = 0, ""
    for number, line in lines:
        if (message := message_of(line)) is None:
            yield number, line
        elif (pending := pending + message).endswith("\n") or len(pending) > MAX_LINE:
            yield from ((number, each) for each in pending.splitlines(keepends=True))
            pending = ""
    if pending:
        yield number, pending
