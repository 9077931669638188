"""The results of an import or an export."""

from typing import NamedTuple

from ..table import Table


class LeftOut(NamedTuple):
    """A row that could not be imported or exported, and why."""

    row: str
    reason: str

    def __str__(self) -> str:
        return f"{self.row}: {self.reason}"


class Exported(NamedTuple):
    content: bytes
    left_out: tuple[LeftOut, ...] = ()


class Imported(NamedTuple):
    tables: tuple[Table, ...]
    left_out: tuple[LeftOut, ...] = ()
