"""The key of a weight: its op, N, K and any further dimensions. Tables, misses, trials and the server all use it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .errors import InputError

WILDCARD = -1
MAX_DIMENSIONS = 32
_DIMENSION = re.compile(r"(?P<name>[\w-]+)=(?:(?P<number>\d{1,18})|(?P<word>[\w.+-]+))", re.ASCII)

DIMENSIONS: dict[str, type[int] | type[str]] = {
    "chained": int,
    "engine": str,
    "experts": int,
    "fallback": int,
    "global_experts": int,
    "group_size": int,
    "lora_rank": int,
    "lora_slices": int,
    "loras": int,
    "top_k": int,
    "zero_points": int,
}
"""Every dimension that tells weights apart besides op, N and K, with the type of its value.

Each is stored as a field or a column of that name, and is absent where it does not apply.
"""

Dims = tuple[tuple[str, Any], ...]
"""A weight's further dimensions, as (name, value) pairs sorted by name."""

ENGINES = ("vllm", "sglang")
"""The serving engines. As the value of `engine`, one marks the rows that tune that engine's own MoE kernel."""
CHAINED = ("chained", 1)
"""Marks a row that was timed behind a dependent launch, prefetching its weights. It serves only such calls."""
FALLBACK = ("fallback", 1)
"""Marks a row that serves only in place of a cuBLASLt row that cannot run. No call or miss has this dimension."""
DEFAULT_GROUP_SIZE = 128
"""The `group_size` of an int4 weight whose key has none."""
_IMPLIED = {"lora_slices": 1, "group_size": DEFAULT_GROUP_SIZE, "zero_points": 0}
"""The values that a key leaves out."""


class WeightKey(NamedTuple):
    """What identifies a weight. Within a table, rows with one key must not overlap in M."""

    op: str
    """An op's name. For a miss that has no op, the name of its dtype."""
    n: int
    k: int
    batch_invariant: bool = False
    dims: Dims = ()

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, self.k

    def with_dim(self, name: str, value: int | str | None) -> "WeightKey":
        """Return this key with one dimension set, or removed if `value` is None. The others are kept."""
        return self._replace(dims=with_dim(self.dims, name, value))

    @property
    def wildcard(self) -> "WeightKey":
        """The key of the rows for any N and K that may serve this weight."""
        return self._replace(n=WILDCARD, k=WILDCARD)

    @property
    def fallback(self) -> "WeightKey":
        """The key of the rows that replace this weight's cuBLASLt rows under another release of the library."""
        return self.with_dim(*FALLBACK)

    @property
    def unknown_dims(self) -> list[str]:
        """The names of its dimensions that only a later release knows. Such a weight is neither served nor tuned."""
        return [name for name, value in self.dims if type(value) is not DIMENSIONS.get(name)]

    @property
    def sizes_text(self) -> str:
        """N, K and the further dimensions, as messages give them."""
        return ("any N and K" if self.n == WILDCARD else f"N={self.n} K={self.k}") + dims_text(self.dims)

    def __str__(self) -> str:
        return f"{self.op} {self.sizes_text}"


def with_dim(dims: Dims, name: str, value: int | str | None) -> Dims:
    """Return the dimensions with one of them set, or removed if `value` is None."""
    fields = dict(dims) | {name: value}
    return dims_of(fields, fields)


def dims_of(fields: Mapping[str, Any], names: Iterable[str] | None = None) -> Dims:
    """Return the dimensions that a stored record has a value for, among `names` or else among `DIMENSIONS`."""
    present = (name for name in (DIMENSIONS if names is None else names) if fields.get(name) is not None)
    return tuple((name, fields[name]) for name in sorted(present))


def is_chained(dims: Dims) -> bool:
    return CHAINED in dims


def engine_of(dims: Dims) -> str | None:
    """Return the engine whose own MoE kernel the rows of a key are for, or None for every other key."""
    return next((value for name, value in dims if name == "engine"), None)


def dims_text(dims: Dims) -> str:
    """Return the dimensions for a message, with a space before each so that they can follow N and K."""
    return "".join(f" {name}={value}" for name, value in dims)


def dims_argument(dims: Dims) -> str:
    """Return the dimensions as the value of `--dims`, which `parse_dims` reads."""
    return ",".join(f"{name}={value}" for name, value in dims)


def parse_dims(text: str) -> Dims:
    """Return the dimensions in a text such as "experts=8,top_k=2"."""
    if not text:
        return ()
    words = "=".join(part.strip() for part in text.split("=")).replace(",", " ").split()
    pairs = filter(None, map(_DIMENSION.fullmatch, words[:MAX_DIMENSIONS]))
    fields = {pair["name"].lower().replace("-", "_"): pair["word"] or int(pair["number"]) for pair in pairs}
    if len(fields) < len(words):
        raise InputError(f"up to {MAX_DIMENSIONS} further dimensions, each once, are written as experts=8,top_k=2")
    return canonical_dims(fields)


def canonical_dims(fields: Mapping[str, Any]) -> Dims:
    """Return dimensions as a key holds them: `global_experts` only if it differs, and none at its implied value."""
    redundant = {"global_experts"} if fields.get("global_experts") == fields.get("experts") else set()
    redundant |= {name for name, value in _IMPLIED.items() if fields.get(name) == value}
    return dims_of(fields, fields.keys() - redundant)
