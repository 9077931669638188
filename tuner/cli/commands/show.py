"""`tuner show`: printing a table's rows."""

from tuning_tables import codec

from .. import options
from ..output import JsonFlag, op_text, print_grid, say


def command(table: options.TableName, device: options.Device = None, as_json: JsonFlag = False) -> None:
    """Print a table's rows. With --json, print it as it is stored.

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
            *(row.origin.m, row.time_us, row.speedup, row.origin.kind),
        )
        for row in entry.table.rows
    )
    print_grid(("op", "N", "K", "M", "config", "at M", "µs", "speed-up", "origin"), cells)
    if entry.table.foreign_rows:
        say(f"{len(entry.table.foreign_rows)} more rows are from a later release.")
