"""MAX's published configs, which seed a search and are a baseline in `tuner bench`."""

from functools import cache

from tuning_tables import Config, Entry, Index, Problem, read_table
from tuning_tables.files import SHIPPED_TABLES
from tuning_tables.ops import scaled_op

_DEVICE = "h100-sxm"


def published_configs(problem: Problem) -> list[Config]:
    """Return the config that MAX publishes for the problem, as a list of one or none."""
    precise = scaled_op(problem.op.numerics.scaling, fast=False) if problem.op.is_fast else problem.op
    row = _index().decide(problem.weight._replace(op=precise), problem.m).row
    return [row.config] if row else []


@cache
def _index() -> Index:
    tables = map(read_table, sorted((SHIPPED_TABLES / _DEVICE).glob("max_*.json")))
    return Index([Entry(table, table.name, named=True) for table in tables], _DEVICE)
