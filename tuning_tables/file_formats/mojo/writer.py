"""A table as Mojo source that MAX can include."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator

from ...configs import Config, RasterOrder, Schedule, Sm90Config
from ...configs.sm90 import MOJO_FIELDS
from ...ops import Op
from ...rows import Row
from ...table import Table
from ..results import Exported, LeftOut
from .scanner import MARK

_PREAMBLE = """\
# The table {name} for {device}, as lists of TuningConfigSM90.
# MAX ignores the comments that hold JSON; `tuner import` reads them.

comptime MAX_M = Int.MAX
"""


def max_can_express(config: Config) -> bool:
    """Return whether a `TuningConfigSM90` can hold everything in this config."""
    return _beyond_max(config) is None


def write_mojo(table: Table) -> Exported:
    """Return the table as one Mojo list for each op, with the rows that MAX cannot express left out."""
    left_out = [LeftOut("a row from a later release", f"unknown {row.unknown}") for row in table.foreign_rows]
    by_op: dict[Op, list[Row]] = defaultdict(list)
    for row in table.rows:
        kind = "batch-invariant rows" if row.batch_invariant else ", ".join(name for name, _ in row.dims)
        if reason := f"MAX has no {kind}" if kind else _beyond_max(row.config):
            left_out.append(LeftOut(str(row), reason))
        else:
            by_op[row.op].append(row)
    lines = [_PREAMBLE.format(name=table.name, device=table.device)]
    for op, rows in by_op.items():
        lines += _list(table, op, rows)
    return Exported("\n".join(lines).encode(), tuple(left_out))


def _beyond_max(config: Config) -> str | None:
    """Return why MAX cannot express a config, or None."""
    if not isinstance(config, Sm90Config):
        return f"MAX has no {config.backend} backend"
    if not config.swap_operands and config.block_tile_shape[0] % (64 * config.num_consumer):
        return "MAX has no tiles that leave a consumer fewer than 64 rows"
    ours = [name for name in config.to_json() if name not in ("backend", *MOJO_FIELDS)]
    return f"MAX has no {', '.join(ours)}" if ours else None


def _list(table: Table, op: Op, rows: list[Row]) -> Iterator[str]:
    source, *others = {row.origin.source for row in rows}
    yield _mark(
        table=table.name,
        op=op,
        device=table.device,
        limits=table.limits.model_dump(),
        shapes=table.shapes,
        source=source if source and not others else f"Mojo export of {table.name}",
    )
    identifier = re.sub(r"^(?=\d)|\W", "_", table.name)
    yield f"comptime {identifier}_{op}_list: List[TuningConfigSM90] = ["
    starts = {(row.key, row.m + 1) for row in rows if row.m is not None}
    for row in rows:
        if row.m_min > 1 and (row.key, row.m_min) not in starts:
            yield f"    {_mark(m_min=row.m_min)}"
        arguments = {"M": row.m or "MAX_M", "N": row.n, "K": row.k}
        arguments |= {name: _spelt(value) for name in MOJO_FIELDS if (value := getattr(row.config, name)) is not None}
        yield "    TuningConfigSM90("
        yield from (f"        {name}={value}," for name, value in arguments.items())
        yield "    ),"
    yield "]\n"


def _mark(**facts: object) -> str:
    return f"{MARK} {json.dumps(facts)}"


def _spelt(value: object) -> str:
    if isinstance(value, Schedule):
        return f"MatmulSchedule.{value}"
    if isinstance(value, RasterOrder):
        return f"RasterOrder.{value}"
    return f"Index{value}" if isinstance(value, tuple) else str(value)
