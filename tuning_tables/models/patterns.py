"""The lists of layers in quantisation configs: names, parts of names, globs and regular expressions."""

import fnmatch
import re
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import regex

from ..errors import InputError
from .config import Stored

MAX_PATTERNS = 2000
MAX_PATTERN_LENGTH = 2000
_SECONDS = 5
_BARE_EXPRESSION = re.compile(r"(?!re:)(?:\.\*|\^|[^\\]*\\)")
"""transformers takes regular expressions without the "re:"."""
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.", "transformer.", "thinker.model.")
_OLDER_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_FUSED_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}


class LayerList:
    """Whether a weight is in a list. Unless `exact`, a name also stands for any run of parts, as "self_attn" does."""

    def __init__(self, entries: Any, what: str, *, exact: bool = False) -> None:
        entries = [entries] if isinstance(entries, str) else entries or []
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise InputError(f"{what} must be a list of layer names")
        entries = [f"re:{each}" if _BARE_EXPRESSION.match(each) and not exact else each for each in entries]
        patterns = {entry for entry in entries if entry.startswith("re:") or "*" in entry or "?" in entry}
        if len(patterns) > MAX_PATTERNS:
            raise InputError(f"{what} has more patterns than the limit of {MAX_PATTERNS}")
        self._what, self._exact, self._deadline = what, exact, time.monotonic() + _SECONDS
        self._names = {entry.removesuffix(".weight").strip(".") for entry in entries if entry not in patterns}
        self._expressions = [self._compile(entry[3:]) for entry in patterns if entry.startswith("re:")]
        globs = (fnmatch.translate(entry[:MAX_PATTERN_LENGTH]) for entry in patterns if not entry.startswith("re:"))
        self._globs = re.compile("|".join(globs) or "(?!)")

    def __contains__(self, weight: Stored) -> bool:
        names = _spellings(weight.name, bool(weight.experts))
        try:
            if self._time_left() and not self._names.isdisjoint(names if self._exact else _runs(names)):
                return True
            return any(self._globs.match(each) for each in _with_ancestors(names) if self._time_left()) or any(
                expression.match(name, timeout=self._time_left()) for expression in self._expressions for name in names
            )
        except TimeoutError:
            raise InputError(f"the patterns in {self._what} take more than {_SECONDS} s to match") from None

    def _time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def _compile(self, pattern: str) -> Any:
        repeats = 1
        for bounds in re.findall(r"\{[\d,\s]*\}", pattern):
            repeats *= max((int(bound[:9]) or 1 for bound in re.findall(r"\d+", bounds)), default=1)
        if len(pattern) > MAX_PATTERN_LENGTH or repeats > 1000:
            raise InputError(f"a pattern in {self._what} is longer than {MAX_PATTERN_LENGTH}, or repeats too often")
        try:
            return regex.compile(pattern)
        except (regex.error, RecursionError) as error:
            raise InputError(f"{pattern!r:.60} in {self._what} is no regular expression: {error}") from None


@lru_cache(4096)
def _spellings(name: str, is_expert: bool) -> tuple[str, ...]:
    """The names that checkpoints and engines have for a weight. The first expert stands for all."""
    parent, _, leaf = name.removeprefix("model.").rpartition(".")
    parents, leaves = [parent], [leaf, *([_FUSED_NAMES[leaf]] if leaf in _FUSED_NAMES else [])]
    if is_expert:
        parents += [f"{parent}.0", f"{parent.replace('.mlp.', '.block_sparse_moe.')}.0"]
        leaves += [_OLDER_NAMES.get(leaf, leaf)]
    own = dict.fromkeys(f"{parent}.{leaf}".lstrip(".") for parent in parents for leaf in leaves)
    return (name, *(prefix + each for prefix in _PREFIXES for each in own))


def _runs(names: Iterable[str]) -> Iterator[str]:
    for parts in (name.split(".") for name in names):
        yield from (".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end))


def _with_ancestors(names: Iterable[str]) -> set[str]:
    return {name.rsplit(".", cut)[0] for name in names for cut in range(4)}
