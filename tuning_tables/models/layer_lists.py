"""The lists of layers in quantisation configs, and matching weights against them within limits on time and memory."""

import json
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import InputError
from . import layer_list_matcher
from .config import StoredWeight

_CPU_SECONDS, _MEMORY_BYTES = 5, 256 << 20
_WALL_SECONDS = 30
"""The limit on elapsed time. It is far above the CPU limit, so that a busy machine refuses no good config."""


class LayerList(NamedTuple):
    """Names, globs and regular expressions that select layers."""

    what: str
    """The list's key in the config."""
    entries: list[str]
    exact: bool
    """Whether names must match whole. Otherwise a name such as "self_attn" matches any run of a weight's parts."""


def layer_list(entries: Any, what: str, *, exact: bool = False) -> LayerList:
    """Return the list that a config has under the key `what`. A single name is a list of one."""
    entries = [entries] if isinstance(entries, str) else entries or []
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise InputError(f"{what} must be a list of layer names")
    return LayerList(what, entries, exact)


def first_lists(lists: Sequence[LayerList], weights: Sequence[StoredWeight]) -> list[int | None]:
    """Return for each weight the place of the first list that names it, or None."""
    if not lists:
        return [None] * len(weights)
    question = json.dumps([lists, [(weight.name, bool(weight.experts)) for weight in weights]]).encode()
    command = [sys.executable, "-P", layer_list_matcher.__file__, str(_CPU_SECONDS), str(_MEMORY_BYTES)]
    try:
        ended = subprocess.run(command, input=question, capture_output=True, timeout=_WALL_SECONDS, check=True)
    except subprocess.SubprocessError:
        keys = " and ".join(dict.fromkeys(each.what for each in lists))
        limits = f"{_CPU_SECONDS} s or {_MEMORY_BYTES >> 20} MB"
        raise InputError(f"the patterns in {keys} take more than the limit of {limits} to match") from None
    answer: str | list[int | None] = json.loads(ended.stdout.splitlines()[-1])
    if isinstance(answer, str):
        raise InputError(answer)
    return answer
