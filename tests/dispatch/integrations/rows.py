"""Rows for the layers of a test's model."""

import dispatch
from dispatch.backends import best_guess
from tests.builders import H100, row, table
from tuning_tables import Problem, merge_table
from tuning_tables.files import user_tables_dir


def tune(weights, engine, *, lost=False, **fields):
    """They cover up to 64 tokens, and beat the engine's kernel unless `lost`."""
    race = {engine: 5.0 if lost else 20.0}
    merge_table(table(*(row(1, 64, n, k, op, rivals_us=race, **fields) for op, n, k in weights)), user_tables_dir())
    dispatch.reload()


def tune_experts(op, n, k, routing, engine, *, lost=False, m=8, grouping=(), **settings):
    problem, race = Problem(op, m, n, k, routing.dims_with(grouping)), {engine: 5.0 if lost else 20.0}
    config = best_guess(problem, H100).model_copy(update=settings)
    merge_table(table(row(1, m, n, k, op, config, dims=problem.dims, rivals_us=race)), user_tables_dir())
    dispatch.reload()
    return problem.weight
