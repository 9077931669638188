"""Giving the same rows to all ranks of an engine that have the same layers, on one host or on several.

Each rank computes a replicated layer, such as a router, for itself. With other rows they would round it differently,
and could then choose other experts. The ranks talk through torch's key-value store and use no collective, so a rank
that never takes part blocks nobody.
"""

import json
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import timedelta
from typing import Any

from torch import distributed

from tuning_tables import Bucket, Entry, codec, policy
from tuning_tables.catalog import Tier

from ... import runtime
from ...cuda.cache import digest
from ...runtime.control import resolve_device
from ..worker import WORKER
from .needs import Needs


def once_among_ranks(name: str, tune: Callable[[], None], needs: Needs, seconds: float, log: logging.Logger) -> None:
    """Run `tune` on the first rank that gets here with this `name`, and give its rows for `needs` to the others.

    The others wait up to `seconds`. They warn if tables that the user configured still make them choose other rows.
    """
    if WORKER.is_single_rank:
        return tune()
    store, key = _store(), f"gemm-dispatch/{name}"
    shapes = {need.weight.shape for need in needs}
    if store.add(f"{key}/ranks", 1) > 1:
        store.wait([key], timedelta(seconds=seconds))
        if shared := json.loads(store.get(key)):
            _adopt(shared["tables"], key, shapes)
            if shared["choices"] != _choices_digest(needs):
                log.warning(
                    "gemm-dispatch: this rank chooses other rows than another rank with the same layers. "
                    "Give every host the same release and the same DISPATCH_TABLES"
                )
        return None
    shared = {}
    try:
        try:
            tune()
        finally:  # rows from before a failure serve too
            shared = {"tables": _users_tables(shapes), "choices": _choices_digest(needs)}
    finally:
        store.set(key, json.dumps(shared))
    return None


def _store() -> Any:
    return distributed.distributed_c10d._get_default_store()


def _adopt(texts: Collection[str], key: str, shapes: Collection[tuple[int, int]]) -> None:
    """Use the first rank's tables, in place of the rows that this host's own folder has for these shapes."""
    tables = (codec.loads(text.encode(), key) for text in texts)
    entries = (Entry(table, f"{key}/{at}", Tier.USER) for at, table in enumerate(tables))
    runtime.current().add_tables(entries, replaced_shapes=shapes)


def _users_tables(shapes: Collection[tuple[int, int]]) -> list[str]:
    """Return the JSON of each of the user's tables that has rows for these shapes, with only those rows."""
    tables = (entry.table for entry in runtime.current().library.catalog.entries if entry.tier is Tier.USER)
    cut = (replace(table, rows=tuple(row for row in table.rows if row.key.shape in shapes)) for table in tables)
    return [codec.dumps(table) for table in cut if table.rows]


def _choices_digest(needs: Needs) -> str:
    """Return a digest of the rows' configs that this rank would run, over each need's range of M."""
    index = runtime.current().library.index(resolve_device(None))
    ranges = ((need.weight, Bucket(need.m_min, need.m)) for need in sorted(needs, key=str))
    rows = (each.decision.row for weight, bucket in ranges for each in policy.choices(index, weight, bucket))
    return digest([row and (row.m_min, row.m, row.config.model_dump_json()) for row in rows])
