"""Finding the rows in Mojo source or in MAX's reference page, and the list that each is in."""

import re
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

from ...errors import InputError
from ..records import json_object
from .values import BUILT_IN, constant, row_arguments

MARK = "# gemm-dispatch:"
"""The start of a comment in which an export says, as JSON, what Mojo cannot about the next list or row."""

MAX_ROW_CHARACTERS = 16_384
MAX_NESTING = 32
MAX_DECLARATIONS = 50_000

_STRING = r'"""(?s:.*?)(?:"""|\Z)|"(?:[^"\\\n]|\\.){0,500}+"' + r"|(?<!\w)'(?:[^'\\\n]|\\.){0,500}+'"
_TOKEN = re.compile(
    rf"{MARK}(?P<mark>.*)|#.*|{_STRING}|\bstruct\s+\w+"
    r"|\b(?:def|fn)[ \t]+(?P<function>\w+)"
    r"|\b(?:comptime|alias|var|let)[ \t]+(?P<declared>\w++)(?:[ \t]*+:[^=\n]{0,200}+)?[ \t]*+="
    r"|(?P<row>\bTuningConfigSM90\s*\()"
    r"|(?P<open>[(\[])|(?P<close>[)\]])"
)
_BRACKET = re.compile(rf"#.*|{_STRING}|(?P<open>[(\[])|(?P<close>[)\]])")
_REST_OF_LINE = re.compile(r".{0,200}$", re.MULTILINE)


class Listing(NamedTuple):
    """A list of rows: the declaration or the function that holds them."""

    name: str
    line: int
    marked: dict[str, Any]


class MaxRow(NamedTuple):
    """One `TuningConfigSM90(...)`, with its list, its line and the comment before it."""

    listing: Listing
    line: int
    arguments: dict[str, Any]
    marked: dict[str, Any]


def scan(text: str) -> Iterator[MaxRow]:
    """Yield each row that is not in a comment or a string."""
    text = text.replace("\u00a0", " ")
    listing = Listing("", 1, {})
    marked: dict[str, Any] = {}
    outer = dict(BUILT_IN)
    names: MutableMapping[str, Any] = outer
    at, line, counted, depth, declarations = 0, 1, 0, 0, 0
    open_list: Listing | None = None
    while token := _TOKEN.search(text, at):
        line += text.count("\n", counted, token.start())
        at, counted, kind = token.end(), token.start(), token.lastgroup
        try:
            if kind == "mark":
                marked = json_object(token["mark"], f"{MARK!r} must be followed by a JSON object")
            elif kind == "row":
                at = _row_end(text, at)
                yield MaxRow(listing, line, row_arguments(text[token.start() : at], names), marked)
                marked, open_list = {}, listing if depth else None
            elif kind in ("open", "close"):
                depth = depth + 1 if kind == "open" else max(depth - 1, 0)
                open_list = open_list if depth else None
            elif kind:
                if (declarations := declarations + 1) > MAX_DECLARATIONS:
                    raise InputError(f"more declarations than the limit of {MAX_DECLARATIONS}")
                if open_list:
                    break
                depth = 0
                # What is declared in a function's body is local to it, and its rows go by the function's name.
                if names is outer or text[token.start() - 1] not in " \t":
                    names = ChainMap({}, outer) if kind == "function" else outer
                    listing, marked = Listing(token[kind], line, marked), {}
                if kind == "declared":
                    _declare(token[kind], _REST_OF_LINE.match(text, at), names)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    if open_list:
        raise InputError(f"line {open_list.line}: the list {open_list.name[:80]} is never closed; is it cut short?")


def _declare(name: str, expression: re.Match[str] | None, names: MutableMapping[str, Any]) -> None:
    if expression and (value := constant(expression[0], names)) is not None:
        names[name] = value
    elif name not in BUILT_IN:
        names.pop(name, None)


def _row_end(text: str, start: int) -> int:
    depth = 1
    for token in _BRACKET.finditer(text, start, start + MAX_ROW_CHARACTERS):
        depth += (token.lastgroup == "open") - (token.lastgroup == "close")
        if depth > MAX_NESTING:
            raise InputError(f"the row is nested deeper than the limit of {MAX_NESTING} levels")
        if depth == 0:
            return token.end()
    raise InputError(f"the row is never closed, or is longer than the limit of {MAX_ROW_CHARACTERS} characters")
