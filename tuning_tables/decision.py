"""The result of a lookup: the rows that can serve a problem, best first, and the reason in words."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .catalog import Entry
from .gains import engine_speedups
from .rows import Row


class Match(NamedTuple):
    """A row that covers a problem, and the table that it is in."""

    row: Row
    entry: Entry


@dataclass(frozen=True, slots=True)
class Decision:
    """Which rows of one key can serve a problem, and why."""

    reason: str
    matches: tuple[Match, ...] = ()
    """Every row that can serve, best first. A later one is used if those before it fail to build or launch."""
    stale: tuple[str, ...] = ()
    """The versions that have changed since the best row was tuned."""
    lost: bool = False
    """Whether it is a miss because the row was slower than the engine's own kernel. No sweep cures that."""

    @property
    def hit(self) -> bool:
        return bool(self.matches)

    @property
    def status(self) -> Literal["hit", "miss"]:
        return "hit" if self.matches else "miss"

    def __int__(self) -> int:
        """Return `DISPATCH_HIT` or `DISPATCH_MISS`."""
        return int(self.hit)

    @property
    def row(self) -> Row | None:
        return self.matches[0].row if self.matches else None

    @property
    def table(self) -> str | None:
        return self.matches[0].entry.table.name if self.matches else None

    def to_json(self) -> dict[str, Any]:
        row = self.row
        return {
            "status": self.status,
            "table": self.table,
            "row": row.to_json() if row else None,
            "reason": self.reason,
            "speedup_over": engine_speedups(row, self.matches[0].entry.table.limits.arch) if row else {},
        }
