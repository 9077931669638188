"""The loaded tables, with a lookup index for each device."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from tuning_tables import Catalog, DeviceLimits, Entry, Index, Table, device_slug, load_catalog
from tuning_tables.catalog import Fetcher, Tier
from tuning_tables.rivals import LayerRivals

from ..backends.staleness import kernel_changes
from ..backends.versions import current_versions
from ..cuda import driver
from ..logs import warn_once
from ..settings import Settings


class Library:
    """One load of the tables. A reload makes a new one."""

    def __init__(
        self,
        settings: Settings,
        fetch: Fetcher | None,
        layer_rivals: LayerRivals,
        added: Iterable[Entry] = (),
        replaced_shapes: Collection[tuple[int, int]] = (),
    ) -> None:
        """`added` has tables that no source holds. They stand in for the user's rows for `replaced_shapes`."""
        self.catalog: Catalog = load_catalog(settings.tables, fetch)
        if replaced_shapes:
            self.catalog.entries = [_without_users_rows(each, replaced_shapes) for each in self.catalog.entries]
        self.catalog.entries += added
        self._settings, self._layer_rivals = settings, layer_rivals
        self._indexes: dict[tuple[str, DeviceLimits | None], Index] = {}
        for fault in self.catalog.faults:
            warn_once(f"a table is left out: {fault}")
        for entry in self.catalog.entries:
            _warn_of_foreign_rows(entry.table)

    def index(self, device: str | int) -> Index:
        """Return the index for a GPU's number or a device's name. A GPU that is present gets the driver's limits."""
        gpu = driver.gpu(device) if isinstance(device, int) else _present(device_slug(device))
        key = (gpu.slug, gpu.limits) if gpu else (device_slug(str(device)), None)
        if key not in self._indexes:
            self._indexes[key] = Index(
                self.catalog.entries,
                key[0],
                key[1],
                current_versions() if gpu else None,
                allow_replayed=self._settings.allow_replayed,
                rival=self._settings.rival,
                layer_rivals=self._layer_rivals,
                kernel_changes=kernel_changes if gpu else None,
            )
        return self._indexes[key]


def _without_users_rows(entry: Entry, shapes: Collection[tuple[int, int]]) -> Entry:
    """Return an entry from the user's folder without its rows for these shapes, and any other entry as it is."""
    if entry.tier is not Tier.USER:
        return entry
    rows = tuple(row for row in entry.table.rows if row.key.shape not in shapes)
    return replace(entry, table=replace(entry.table, rows=rows))


def _present(slug: str) -> driver.Gpu | None:
    """Return a GPU of this kind, but only if the driver has already started, since the process may yet fork."""
    return next((gpu for gpu in driver.present_gpus() if gpu.slug == slug), None) if driver.is_started() else None


def _warn_of_foreign_rows(table: Table) -> None:
    if rows := table.foreign_rows:
        warn_once(f"{len(rows)} rows of {table.name} are skipped: this release does not know {rows[0].unknown}")
