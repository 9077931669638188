"""The one key of a weight. Tables, misses, trials and the server all carry it whole."""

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
    "lora_rank": int,
    "lora_slices": int,
    "loras": int,
    "top_k": int,
}
"""What tells weights apart besides op, N and K, with the type of its value. A family adds its own here, and only here.

Each is stored as a field or a column of that name, and is absent where it does not apply.
"""

Dims = tuple[tuple[str, Any], ...]
"""Further dimensions, as names and values in the order of the names."""

CHAINED = ("chained", 1)
"""Such a row was timed behind a dependent launch, loading its weights before its wait. It serves only such calls."""
FALLBACK = ("fallback", 1)
"""Such a row serves its weight only in place of a cuBLASLt row that cannot run. No call or miss has this dimension."""


class WeightKey(NamedTuple):
    """Rows with one key must not overlap in M."""

    op: str
    """An op's name. For a miss that has no op, its dtype."""
    n: int
    k: int
    batch_invariant: bool = False
    dims: Dims = ()

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, self.k

    @property
    def wildcard(self) -> "WeightKey":
        """The key of the rows for any N and K that may serve this weight."""
        return self._replace(n=WILDCARD, k=WILDCARD)

    @property
    def fallback(self) -> "WeightKey":
        """The key of the rows that replace this weight's cuBLASLt rows under another release of the library."""
        return self._replace(dims=tuple(sorted((*without_fallback(self.dims), FALLBACK), key=lambda each: each[0])))

    @property
    def unknown_dims(self) -> list[str]:
        """The dimensions of a later release. Such a weight is kept apart, and is neither served nor tuned."""
        return [name for name, value in self.dims if type(value) is not DIMENSIONS.get(name)]

    def __str__(self) -> str:
        shape = "any N and K" if self.n == WILDCARD else f"N={self.n} K={self.k}"
        return f"{self.op} {shape}{dims_text(self.dims)}"


def dims_of(fields: Mapping[str, Any], names: Iterable[str] | None = None) -> Dims:
    """Those of `names` that a stored record has a value for; by default the dimensions of this release."""
    present = (name for name in (DIMENSIONS if names is None else names) if fields.get(name) is not None)
    return tuple((name, fields[name]) for name in sorted(present))


def is_chained(dims: Dims) -> bool:
    return CHAINED in dims


def without_fallback(dims: Dims) -> Dims:
    return tuple(each for each in dims if each != FALLBACK)


def dims_text(dims: Dims) -> str:
    """With a space before each, so that it can follow N and K."""
    return "".join(f" {name}={value}" for name, value in dims)


def dims_argument(dims: Dims) -> str:
    """As `parse_dims` reads them."""
    return ",".join(f"{name}={value}" for name, value in dims)


def parse_dims(text: str) -> Dims:
    """From such a text as "experts=8,top_k=2"."""
    if not text:
        return ()
    words = "=".join(part.strip() for part in text.split("=")).replace(",", " ").split()
    pairs = filter(None, map(_DIMENSION.fullmatch, words[:MAX_DIMENSIONS]))
    fields = {pair["name"].lower().replace("-", "_"): pair["word"] or int(pair["number"]) for pair in pairs}
    if len(fields) < len(words):
        raise InputError(f"up to {MAX_DIMENSIONS} further dimensions, each once, are written as experts=8,top_k=2")
    return canonical_dims(fields)


def canonical_dims(fields: Mapping[str, Any]) -> Dims:
    """As a key holds what a user wrote: `global_experts` only with expert parallelism, `lora_slices` only above 1."""
    redundant = {"global_experts"} if fields.get("global_experts") == fields.get("experts") else set()
    redundant |= {"lora_slices"} if fields.get("lora_slices") == 1 else set()
    return dims_of(fields, fields.keys() - redundant)
