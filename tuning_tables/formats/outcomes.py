"""What an import or an export gives."""

from typing import NamedTuple

from ..table import Table


class LeftOut(NamedTuple):
    """A row that did not make the crossing, and why."""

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
