"""How commands print. Results go to standard output; notes and progress go to standard error."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from tuning_tables.errors import printable
from tuning_tables.keys import WeightKey, dims_text

JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
_MOST_FOLDED_ROWS = 200


def console(*, stderr: bool = False) -> Console:
    """Return a console that treats no text as markup, and that does not wrap lines in a pipe."""
    plain = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = 400
    return plain


def say(text: str = "") -> None:
    """Print a result on standard output."""
    console().print(_plain(text), soft_wrap=True)


def note(*texts: str) -> None:
    """Print messages on standard error, each on its own line."""
    for text in texts:
        console(stderr=True).print(_plain(text), soft_wrap=True)


def _plain(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_grid(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a table, with numbers aligned right, floats to two places, and None as a dash."""
    cells = [list(row) for row in rows]
    numeric = [all(isinstance(row[at], int | float | None) for row in cells) for at in range(len(header))]
    texts = [[_cell(cell) for cell in row] for row in cells]
    if len(texts) > _MOST_FOLDED_ROWS:  # rich takes over a millisecond to fit a row to the screen
        widths = [max(map(len, column)) for column in zip(header, *texts, strict=False)]
        line = "   ".join(f"{{:{'>' if right else '<'}{width}}}" for right, width in zip(numeric, widths, strict=True))
        print("\n".join(line.format(*row).rstrip() for row in (header, *texts)))
        return
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title, right in zip(header, numeric, strict=True):
        grid.add_column(title, justify="right" if right else "left", overflow="fold")
    for row in texts:
        grid.add_row(*row)
    console().print(grid)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else printable(str(value))


def op_text(key: WeightKey) -> str:
    """Return a weight's key as text, without N and K, which have columns of their own."""
    return key.op + " invariant" * key.batch_invariant + dims_text(key.dims)


def note_skipped(skipped: Mapping[str, int]) -> None:
    for cause, count in sorted(skipped.items(), key=lambda item: -item[1]):
        note(f"skipped {count} that cannot be tuned: {cause}")


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Show a progress bar. Call the yielded function after each step, or with the steps done and their total.

    Where standard error is no terminal, a line is printed for each tenth instead.
    """
    screen = console(stderr=True)
    columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("left"))
    with Progress(
        *columns, console=screen, transient=True, disable=not screen.is_terminal, redirect_stdout=False
    ) as bar:
        bar.add_task(title, total=total)
        task, start = bar.tasks[0], time.monotonic()

        def advance(done: int | None = None, total: int | None = None) -> None:
            before = task.completed
            bar.update(task.id, completed=before + 1 if done is None else done, total=total)
            whole, elapsed = task.total or 1, time.monotonic() - start
            if not screen.is_terminal and elapsed > 2 and 10 * task.completed // whole > 10 * before // whole:
                note(f"{title}: {task.completed:.0f}/{whole:.0f}, {elapsed * (whole / task.completed - 1):.0f} s left")

        yield advance
