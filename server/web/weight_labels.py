"""Labels for weights, and the table page's filter on them."""

from collections.abc import Callable
from functools import cache

from tuning_tables import Table
from tuning_tables.keys import WILDCARD, WeightKey, dims_of, dims_text
from tuning_tables.rows import ForeignRow

_NO_DIMENSIONS = {"op", "m_min", "m", "n", "k", "batch_invariant", "config", "time_us", "baseline_us", "origin"}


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
    """Return a test for keys whose label has each word of `weight`. A wildcard passes for the shapes it serves."""
    wanted = set(weight.lower().replace(" x ", "x").replace(",", " ").split())
    served = {f"{n}x{k}" for n, k in table.shapes} or {word for word in wanted if word.replace("x", "").isdecimal()}

    @cache
    def passes(key: WeightKey) -> bool:
        missing = wanted - set(weight_text(key).lower().split())
        return op in ("", key.op) and (not missing or (key.n == WILDCARD and missing <= served))

    return passes
