"""How commands print. Results go to standard output; notes and progress go to standard error."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


def console(*, stderr: bool = False) -> Console:
    """A console that treats no text as markup, and that does not wrap lines in a pipe."""
    plain = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = 400
    return plain


def say(text: str = "") -> None:
    console().print(text, soft_wrap=True)


def note(text: str) -> None:
    console(stderr=True).print(text, soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_grid(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A table with numbers to the right, floats to two places, and None as a dash."""
    cells = [list(row) for row in rows]
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for at, title in enumerate(header):
        numeric = all(isinstance(row[at], int | float | None) for row in cells)
        grid.add_column(title, justify="right" if numeric else "left", overflow="fold")
    for row in cells:
        grid.add_row(
            *("-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        )
    console().print(grid)
