"""`tuner plot`: drawing a table and its search."""

from pathlib import Path
from typing import Annotated

import typer

from tuning_tables import InputError
from tuning_tables.catalog import Tier
from tuning_tables.files import write_atomically

from .. import options
from ..output import note, say


def command(
    table: options.TableName,
    out: Annotated[Path, typer.Option(help="The file to write: .png, .svg or .html.")],
    device: options.Device = None,
    op: options.Ops = None,
    engine: options.Engine = None,
    kind: Annotated[list[str] | None, typer.Option(help="Any of speedup, roofline and search; by default all.")] = None,
    trials: Annotated[Path | None, typer.Option(help="Parquet trials; by default those of the table's sweeps.")] = None,
) -> None:
    """Draw a table's speed-up against M, its roofline, and the progress of its search.

    The speed-up is over --engine, by default over one that the rows raced, and otherwise over their baseline.

    \b
    Examples:
      tuner plot llama_8b_fp8 --out llama.html
      tuner plot llama_8b_fp8 --op fp8_row --kind speedup --out speedup.png
    """
    from ...measure.replay import RECORDINGS
    from ...measure.trials import by_problem, read_trials, trials_dir
    from ...reports import plots

    kinds, ops = options.words(kind, "--kind") or plots.KINDS, options.parse_ops(op)
    if set(kinds) - set(plots.KINDS):
        raise InputError(f"--kind takes {', '.join(plots.KINDS)}")
    if (suffix := out.suffix.lower()) not in (".png", ".svg", ".html"):
        raise InputError("--out must end in .png, .svg or .html")
    entry = options.open_table(table, device)
    chosen = entry.table.only(ops)
    shipped = entry.tier is Tier.SHIPPED
    usual = RECORDINGS / f"{chosen.device}.parquet" if shipped else trials_dir(chosen.device, chosen.name)
    found = read_trials([trials] if trials else [usual] if usual.exists() else [])
    keys = {row.problem.weight for row in chosen.rows}
    found = found.iloc[[at for problem, places in by_problem(found).items() if problem.weight in keys for at in places]]
    write_atomically(out, plots.render(plots.draw(chosen, kinds, found, engine), suffix))
    if found.empty and "search" in kinds:
        note("No trials of this table were found, so the search is not drawn; name them with --trials.")
    say(f"Wrote {out}")
