"""Further arguments for an engine, so that it is measured as the user serves it."""

import os
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tuning_tables import InputError


def given_options(variable: str) -> dict[str, Any]:
    try:
        return TypeAdapter(dict[str, Any]).validate_json(os.environ.get(variable) or "{}")
    except ValidationError as error:
        raise InputError(f"{variable} must be a JSON object of arguments: {error.errors()[0]['msg']}") from None
