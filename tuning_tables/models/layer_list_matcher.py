"""A script that matches a checkpoint's weights against the lists of layers in its quantisation config.

The lists hold other people's regular expressions, which may need any amount of time and memory. So this runs in a
process of its own, under limits. It imports nothing of the package, so that it starts quickly.
"""

import fnmatch
import json
import sys
from collections.abc import Iterable, Iterator

import regex

_BARE_EXPRESSION = regex.compile(r"(?!re:)(?:\.\*|\^|[^\\]*\\)")
"""Matches an entry that is a regular expression without "re:", which transformers accepts."""
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.", "transformer.", "thinker.model.")
_OLDER_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
FUSED_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}


class _CompiledList:
    """One list of layers: names, globs and regular expressions."""

    def __init__(self, what: str, entries: list[str], exact: bool) -> None:
        entries = [f"re:{each}" if not exact and _BARE_EXPRESSION.match(each) else each for each in entries]
        expressions = {entry for entry in entries if entry.startswith("re:")}
        globs = {entry for entry in entries if "*" in entry or "?" in entry} - expressions
        self._exact = exact
        self._names = {entry.removesuffix(".weight").strip(".") for entry in {*entries} - expressions - globs}
        self._expressions = [_compile(entry[3:], what) for entry in expressions]
        self._globs = globs and _compile("|".join(map(fnmatch.translate, globs)), what)

    def holds(self, names: tuple[str, ...]) -> bool:
        """Return whether the list names a weight that has these spellings."""
        if self._names and not self._names.isdisjoint(names if self._exact else _runs(names)):
            return True
        if self._globs and any(map(self._globs.match, _with_ancestors(names))):
            return True
        return any(expression.match(name) for expression in self._expressions for name in names)


def _compile(pattern: str, what: str) -> "regex.Pattern[str]":
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        print(json.dumps(f"{pattern!r:.60} in {what} is no regular expression: {error!s:.100}"))
        sys.exit()


def _spellings(name: str, is_expert: bool) -> tuple[str, ...]:
    """Return the names that checkpoints and engines have for a weight. The first expert stands for all."""
    parent, _, leaf = name.removeprefix("model.").rpartition(".")
    parents, leaves = [parent], [leaf, *([FUSED_NAMES[leaf]] if leaf in FUSED_NAMES else [])]
    if is_expert:
        parents += [f"{parent}.0", f"{parent.replace('.mlp.', '.block_sparse_moe.')}.0"]
        leaves += [_OLDER_NAMES.get(leaf, leaf)]
    own = dict.fromkeys(f"{parent}.{leaf}".lstrip(".") for parent in parents for leaf in leaves)
    return (name, *(prefix + each for prefix in _PREFIXES for each in own))


def _runs(names: Iterable[str]) -> Iterator[str]:
    """Yield every run of consecutive parts of these dotted names."""
    for parts in (name.split(".") for name in names):
        yield from (".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end))


def _with_ancestors(names: Iterable[str]) -> set[str]:
    return {name.rsplit(".", cut)[0] for name in names for cut in range(4)}


def _main(seconds: int, memory_bytes: int) -> None:
    """Read lists and weights as JSON. Print the place of each weight's first list, or else a message."""
    if sys.platform == "linux":
        import resource

        limits = {resource.RLIMIT_CPU: seconds, resource.RLIMIT_AS: memory_bytes, resource.RLIMIT_CORE: 0}
        for kind, most in limits.items():
            allowed = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (most if allowed == resource.RLIM_INFINITY else min(most, allowed),) * 2)
    given, weights = json.load(sys.stdin)
    lists = [_CompiledList(*each) for each in given]
    spelt = (_spellings(*weight) for weight in weights)
    print(json.dumps([next((at for at, each in enumerate(lists) if each.holds(names)), None) for names in spelt]))


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
