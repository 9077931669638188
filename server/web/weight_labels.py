"""Labels for weights, and the table page's filter on them."""

import re
from collections.abc import Callable
from functools import cache

from tuning_tables import Table
from tuning_tables.keys import WILDCARD, WeightKey, dims_of, dims_text
from tuning_tables.rows import ForeignRow

_NO_DIMENSIONS = {"op", "m_min", "m", "n", "k", "batch_invariant", "config", "time_us", "baseline_us", "origin"}
_TIMES = re.compile(r"(?<=\d)\s*[x*\N{MULTIPLICATION SIGN}]\s*(?=\d)")
_SIZE_WORD = re.compile(r"\d+x\d+|([nk]=)?\d+")


def weight_text(key: WeightKey) -> str:
    """Return a key without its op, such as "1536x4096 experts=128 top_k=8"."""
    shape = "any" if key.n == WILDCARD else f"{key.n}x{key.k}"
    return shape + dims_text(key.dims)[:500] + " batch-invariant" * key.batch_invariant


def foreign_key(row: ForeignRow) -> WeightKey:
    """Return a key for showing and filtering a later release's row. Each unknown field counts as a dimension."""
    stored = row.stored
    dims = tuple((name, str(value)) for name, value in dims_of(stored, stored.keys() - _NO_DIMENSIONS))
    return WeightKey(stored["op"], stored["n"], stored["k"], stored.get("batch_invariant", False), dims)


def weight_filter(table: Table, op: str, weight: str) -> Callable[[WeightKey], bool]:
    """Return a test for keys that fit each word of `weight`, such as 4096, 6144x4096, N=6144 or experts=128.

    A wildcard passes for the shapes that it serves.
    """
    wanted = set(re.sub(r"\s*=\s*", "=", _TIMES.sub("x", weight.lower())).replace(",", " ").split())

    @cache
    def passes(key: WeightKey) -> bool:
        missing = wanted - set(weight_text(key).lower().split())
        if key.n == WILDCARD and not table.shapes:
            return op in ("", key.op) and all(map(_SIZE_WORD.fullmatch, missing))
        shapes = table.shapes if key.n == WILDCARD else [key.shape]
        return op in ("", key.op) and any(
            missing <= {f"{n}x{k}", str(n), str(k), f"n={n}", f"k={k}"} for n, k in shapes
        )

    return passes
