"""`tuner show`: printing a table's rows."""

from tuning_tables import codec
from tuning_tables.gains import engine_speedups
from tuning_tables.keys import ENGINES

from .. import options
from ..output import JsonFlag, op_text, print_grid, say


def command(table: options.TableName, device: options.Device = None, as_json: JsonFlag = False) -> None:
    """Print a table's rows, with their speed-ups over each engine and over their baseline.

    With --json, print it as it is stored.

    \b
    Examples:
      tuner show llama_8b_fp8 --device h100
      tuner show max_llama_405b_fp8 --json
    """
    entry = options.open_table(table, device)
    if as_json:
        print(codec.dumps(entry.table), end="")
        return
    say(f"{entry.table.name} for {entry.table.device}, from {entry.location}")
    cells = (
        (
            *(op_text(row.key), row.n, row.k, row.bucket, row.config.summary()),
            *(row.origin.m, row.time_us, *map(engine_speedups(row, entry.table.limits.arch).get, ENGINES)),
            *(row.speedup, row.origin.kind),
        )
        for row in entry.table.rows
    )
    gains = (f"over {name}" for name in (*ENGINES, "baseline"))
    print_grid(("op", "N", "K", "M", "config", "at M", "µs", *gains, "origin"), cells)
    if entry.table.foreign_rows:
        say(f"{len(entry.table.foreign_rows)} more rows are from a later release.")
