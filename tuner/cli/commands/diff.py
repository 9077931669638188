"""`tuner diff`: comparing two tables."""

from typing import Annotated

import typer

from tuning_tables import InputError
from tuning_tables.diff import NOISE, compare

from .. import options
from ..output import JsonFlag, op_text, print_grid, print_json, say


def command(
    old: Annotated[str, typer.Argument(help="A table's name or file.")],
    new: Annotated[str, typer.Argument(help="The table to compare it with.")],
    device: options.Device = None,
    noise: Annotated[float, typer.Option(help="The relative change in speed-up that counts as noise.")] = NOISE,
    everything: Annotated[bool, typer.Option("--all", help="List the noise too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare two tables range by range, and tell change from noise. Regressions come first.

    \b
    Examples:
      tuner diff tuning_tables/shipped/h100-sxm/llama_8b_fp8.json tuning_tables/shipped/h200/llama_8b_fp8.json
      tuner diff before/h100-sxm/mine.json after/h100-sxm/mine.json --json
    """
    if not 0 <= noise <= 1:
        raise InputError("--noise must be a share from 0 to 1, such as 0.03")
    before, after = (options.open_table(name, device).table for name in (old, new))
    changes, counts, header = compare(before, after, noise)
    if as_json:
        print_json({"header": header, "counts": counts, "changes": [change.to_json() for change in changes]})
        return
    cells = [
        [op_text(each.key), *each.key.shape, each.bucket, each.kind, each.ratio, *each.configs()]
        for each in changes
        if everything or each.kind != "noise"
    ]
    if cells:
        print_grid(("op", "N", "K", "M", "change", "ratio", "old", "new"), cells)
    say(", ".join(f"{count} {kind}" for kind, count in counts.items()) or "The tables have the same rows.")
    for change in header:
        say(f"The table's {change}.")
