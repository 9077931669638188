"""Further arguments for an engine, so that it is measured as the user serves it."""

import json
import os
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tuning_tables import InputError


def given_options(variable: str) -> dict[str, Any]:
    try:
        return TypeAdapter(dict[str, Any]).validate_json(os.environ.get(variable) or "{}")
    except ValidationError as error:
        raise InputError(f"{variable} must be a JSON object of arguments: {error.errors()[0]['msg']}") from None


def as_flags(options: Mapping[str, Any], *, negatable: bool) -> list[str]:
    """Return an engine's Python arguments as flags of its server. With `negatable`, False becomes --no-NAME."""
    flags = []
    for name, value in options.items():
        spelt = name.replace("_", "-")
        if value is True or (value is False and negatable):
            flags.append(f"--{spelt}" if value else f"--no-{spelt}")
        elif value is not None and value is not False:
            values = value if isinstance(value, list) else [value]
            flags += [f"--{spelt}", *(each if isinstance(each, str) else json.dumps(each) for each in values)]
    return flags


def as_options(parser: ArgumentParser, flags: Sequence[str], required: Sequence[str] = ()) -> dict[str, Any]:
    """Return the Python arguments that `flags` change, as read by the engine's own parser."""
    usual, given = (vars(parser.parse_args([*required, *more])) for more in ((), flags))
    return {name: value for name, value in given.items() if name not in usual or value != usual[name]}
