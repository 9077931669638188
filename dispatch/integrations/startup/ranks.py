"""Having one rank tune for all ranks of an engine that have the same layers, on its host or on others.

They talk through torch's key-value store and use no collective, so a rank that never takes part blocks nobody.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import timedelta

from torch import distributed

from tuning_tables import Entry, codec
from tuning_tables.catalog import Tier

from ... import runtime
from ..worker import WORKER


def once_among_ranks(name: str, tune: Callable[[], None], shapes: Collection[tuple[int, int]], seconds: float) -> None:
    """Run `tune` on the first rank that gets here with this `name`, and give its rows for `shapes` to the others.

    The others wait up to `seconds`.
    """
    if WORKER.is_single_rank:
        return tune()
    store, key = distributed.distributed_c10d._get_default_store(), f"gemm-dispatch/{name}"
    if store.add(f"{key}/ranks", 1) > 1:
        store.wait([key], timedelta(seconds=seconds))
        tables = (codec.loads(text.encode(), key) for text in json.loads(store.get(key)))
        # Before this host's own tables, which may hold other rows for these weights.
        entries = (Entry(table, f"{key}/{at}", Tier.USER, position=-1) for at, table in enumerate(tables))
        return runtime.current().add_tables(entries)
    texts: list[str] = []
    try:
        tune()
        texts = _users_tables(shapes)
    finally:
        store.set(key, json.dumps(texts))


def _users_tables(shapes: Collection[tuple[int, int]]) -> list[str]:
    """Return the JSON of each of the user's tables that has rows for these shapes, with only those rows."""
    tables = (entry.table for entry in runtime.current().library.catalog.entries if entry.tier is Tier.USER)
    cut = (replace(table, rows=tuple(row for row in table.rows if row.key.shape in shapes)) for table in tables)
    return [codec.dumps(table) for table in cut if table.rows]
