"""Rows for the layers of a test's model."""

import dispatch
from tests.builders import row, table
from tuning_tables import merge_table
from tuning_tables.files import user_tables_dir


def tune(weights, engine, *, lost=False):
    """They cover up to 64 tokens, and beat the engine's kernel unless `lost`."""
    race = {engine: 5.0 if lost else 20.0}
    merge_table(table(*(row(1, 64, n, k, op, rivals_us=race) for op, n, k in weights)), user_tables_dir())
    dispatch.reload()
