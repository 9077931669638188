"""The tables in force at one time, arranged for each device that asks."""

from collections.abc import Sequence
from functools import cache

from tuning_tables import Catalog, DeviceLimits, Index, Table, device_slug, load_catalog
from tuning_tables.catalog import Fetcher

from .cuda import driver
from .logs import warn_once
from .settings import Settings
from .versions import current_versions


class Library:
    def __init__(self, settings: Settings, fetch: Fetcher | None = None) -> None:
        self.catalog: Catalog = load_catalog(settings.tables, fetch)
        self._allow_replayed = settings.allow_replayed
        self._indexes: dict[tuple[str, DeviceLimits | None], Index] = {}
        for fault in self.catalog.faults:
            warn_once(f"a table is left out: {fault}")
        for entry in self.catalog.entries:
            _warn_of_foreign_rows(entry.table)

    def index(self, device: str | int) -> Index:
        """For a card's number, or a device's name. A card that is present has the driver's limits."""
        card = driver.card(device) if isinstance(device, int) else _present(device_slug(device))
        key = (card.slug, card.limits) if card else (device_slug(str(device)), None)
        if key not in self._indexes:
            versions = current_versions() if card else None
            self._indexes[key] = Index(
                self.catalog.entries, key[0], key[1], versions, allow_replayed=self._allow_replayed
            )
        return self._indexes[key]


def present_cards() -> Sequence[driver.Card]:
    return [driver.card(index) for index in range(driver.card_count())]


@cache
def _present(slug: str) -> driver.Card | None:
    # Asking the driver starts it, which a process that only computes on the CPU, and may fork, does not want.
    return None if slug in ("cpu", "meta") else next((card for card in present_cards() if card.slug == slug), None)


def _warn_of_foreign_rows(table: Table) -> None:
    if rows := table.foreign_rows:
        warn_once(f"{len(rows)} rows of {table.name} are skipped: this release does not know {rows[0].unknown}")
