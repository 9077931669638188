"""MAX's configs: the published ones, which seed a search and race in `tuner bench`, and ours in MAX's fields."""

from functools import cache

from dispatch.backends import get_backend
from tuning_tables import Config, DeviceLimits, Entry, Index, Problem, Sm90Config, read_table
from tuning_tables.configs.sm90 import MOJO_FIELDS
from tuning_tables.files import SHIPPED_TABLES
from tuning_tables.ops import precise_op

_DEVICE = "h100-sxm"


def published_configs(problem: Problem) -> list[Config]:
    """Return the config that MAX publishes for the problem, as a list of one or none."""
    precise = precise_op(problem.op.dense) if problem.op.is_fast else problem.op
    row = _index().decide(problem.weight._replace(op=precise), problem.m).row
    return [row.config] if row else []


def max_seeds(problem: Problem, limits: DeviceLimits, size: int) -> list[Config]:
    """Return our Hopper candidates, cut down to the fields that MAX has. Its tiles have at least 64 tokens."""
    space = get_backend(Sm90Config.backend).space(problem._replace(m=max(64, problem.m)), limits, size)
    unswapped = (vars(each.config) for each in space if not vars(each.config)["swap_operands"])
    return [Sm90Config(**{name: fields[name] for name in MOJO_FIELDS}) for fields in unswapped]


@cache
def _index() -> Index:
    tables = map(read_table, sorted((SHIPPED_TABLES / _DEVICE).glob("max_*.json")))
    return Index([Entry(table, table.name, named=True) for table in tables], _DEVICE)
