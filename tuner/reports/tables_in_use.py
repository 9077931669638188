"""The tables that this GPU uses, and the file that takes the renewed rows of each."""

from collections.abc import Sequence
from pathlib import Path

from tuning_tables import Entry, Index, Match
from tuning_tables.files import user_tables_dir
from tuning_tables.store import table_path

from ..measure import Environment
from .repair import is_own_file
from .unpublished import UnpublishedRows, unpublished_rows


class TablesInUse:
    """A search order under today's versions. A server's tables appear with their unpublished renewals."""

    def __init__(self, entries: Sequence[Entry], environment: Environment) -> None:
        self._device = environment.device
        self._unpublished: dict[int, UnpublishedRows] = {}
        """The stores of the servers' tables, by the id of their entry in the index."""
        shown = []
        for entry in entries:
            store = unpublished_rows(entry, self._device)
            shown.append(store.applied_to(entry) if store else entry)
            if store:
                self._unpublished[id(shown[-1])] = store
        self.index = Index(shown, self._device, environment.limits, environment.versions)

    def why_unrenewable(self, match: Match) -> str | None:
        """Return why new times for a row cannot be stored anywhere that dispatch would read them, or None."""
        row, entry = match
        if row.is_wildcard:
            return "they are wildcard rows, which have no one weight to race"
        if entry.table.opt_in and not is_own_file(entry, self._device):
            return f"{entry.table.name} is opt-in, and no file of yours"
        if row.is_fallback and entry.table.device != self._device:
            return f"they are fallback rows that are borrowed from {entry.table.device}"
        return None

    def file_for(self, entry: Entry) -> Path:
        """Return the file for an entry's renewed rows. Shipped and borrowed rows go to the user's table folder."""
        if store := self._unpublished.get(id(entry)):
            return store.open()
        if is_own_file(entry, self._device):
            return Path(entry.location)
        return table_path(user_tables_dir(), self._device, entry.table.name)
