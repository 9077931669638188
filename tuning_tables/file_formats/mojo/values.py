"""The value of a Mojo expression in a tuning row.

These expressions have Python's grammar, so `ast` parses them. The tree is only ever walked: what is not listed here
is refused, and nothing is run.
"""

import ast
import operator
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...configs import RasterOrder, Schedule
from ...configs.sm90 import MOJO_FIELDS
from ...errors import InputError

INT_MAX = 2**63 - 1
ARGUMENTS = ("M", "N", "K", *MOJO_FIELDS)
"""The arguments of `TuningConfigSM90`, in order. The first nine are required."""

BUILT_IN: dict[str, Any] = {
    "MAX_M": INT_MAX,
    "Int.MAX": INT_MAX,
    "H100.sm_count": 132,
    # MAX's 16-bit lists take these three as parameters.
    "size_factor": 1,
    "mma_k": 16,
    "BK": 64,
    **{f"MatmulSchedule.{member}": member for member in Schedule},
    **{f"RasterOrder.{member}": member for member in RasterOrder},
}

_REQUIRED = 9
_GROUP = "dispatch_group"
_WRAPPERS = ("Int", "UInt", "Int8", "Int32", "UInt32", "Int64", "Bool", "Optional", "OptionalReg", "NoneType")
_ENUMERATIONS: dict[str, list[object]] = {"MatmulSchedule": list(Schedule), "RasterOrder": list(RasterOrder)}
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def row_arguments(text: str, names: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of one `TuningConfigSM90(...)`, by name."""
    call = _parse(text)
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise InputError("not a plain TuningConfigSM90(...)")
    if len(call.args) > len(ARGUMENTS) + 1:
        raise InputError(f"{len(call.args)} arguments are too many")
    nodes = dict(zip((*ARGUMENTS, _GROUP), call.args, strict=False))
    for keyword in call.keywords:
        if keyword.arg not in (*ARGUMENTS, _GROUP):
            raise InputError(f"unknown argument {keyword.arg!s:.40}")
        if keyword.arg in nodes:
            raise InputError(f"{keyword.arg} is given twice")
        nodes[keyword.arg] = keyword.value
    if missing := [name for name in ARGUMENTS[:_REQUIRED] if name not in nodes]:
        raise InputError(f"the row has no {', '.join(missing)}")
    arguments = {}
    for name in filter(nodes.__contains__, ARGUMENTS):
        try:
            arguments[name] = _value(nodes[name], names)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        except RecursionError:
            raise InputError(f"{name}: the expression is too long") from None
    return arguments


def constant(text: str, names: Mapping[str, Any]) -> Any:
    """Return the value of a declaration, or None if it is not one that a row could use."""
    with suppress(InputError, RecursionError):
        return _value(_parse(text), names)
    return None


def _parse(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise InputError(f"{error.msg}, near {(error.text or '').strip()[:60]!r}") from None
    except (ValueError, RecursionError, MemoryError):
        raise InputError("the row cannot be parsed") from None


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=bool() | None as value):
            return value
        case ast.Constant(value=int() as number):
            return _bounded(number)
        case ast.Name() | ast.Attribute() if (name := _dotted(node)) in names:
            return names[name]
        case ast.Attribute(value=ast.Call() as gpu, attr="sm_count") if _dotted(gpu.func) == "GPUInfo.from_family":
            return _value(gpu, names)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(_integer(item, names) for item in items)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_integer(operand, names)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            try:
                return _bounded(_OPERATORS[type(sign)](_integer(left, names), _integer(right, names)))
            except ZeroDivisionError:
                raise InputError("division by zero") from None
        case ast.IfExp(test=test, body=body, orelse=other) if type(chosen := _value(test, names)) is bool:
            return _value(body if chosen else other, names)
        case ast.Call(func=callee, args=items) if all(word.arg == "__list_literal__" for word in node.keywords):
            name = _dotted(callee.value if isinstance(callee, ast.Subscript) else callee)
            if name in ("Index", "IndexList"):
                return tuple(_integer(item, names) for item in items)
            if name in _WRAPPERS and len(items) <= 1:
                return _value(items[0], names) if items else None
            if name == "GPUInfo.from_family" and items:  # the reference page prints a GPU for its SM count
                return _integer(items[-1], names)
            if name in _ENUMERATIONS and len(items) == 1:
                members, number = _ENUMERATIONS[name], _integer(items[0], names)
                if 0 <= number < len(members):
                    return members[number]
    raise InputError(f"{_shown(node)} is not understood")


def _integer(node: ast.expr, names: Mapping[str, Any]) -> int:
    value = _value(node, names)
    if type(value) is not int:
        raise InputError(f"{_shown(node)} is not a whole number")
    return value


def _bounded(number: int) -> int:
    if abs(number) > INT_MAX:
        raise InputError("a number does not fit in 64 bits")
    return number


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def _shown(node: ast.expr) -> str:
    try:
        return ast.unparse(node)[:60]
    except ValueError:  # an integer with more digits than Python will print
        return "the expression"
