"""`tuner tables`: listing the tables that dispatch searches."""

from typing import Any

from tuning_tables import Entry, device_slug, load_catalog

from .. import options
from ..output import JsonFlag, note, print_grid, print_json


def command(device: options.Device = None, as_json: JsonFlag = False) -> None:
    """List the tables in the order that dispatch searches them.

    \b
    Examples:
      tuner tables
      tuner tables --device h100 --json
    """
    slug = None if device is None else device_slug(device)
    catalog = load_catalog(fetch=options.fetch_tables)
    listed = [describe(entry) for entry in catalog.entries if slug in (None, entry.table.device)]
    if as_json:
        print_json(listed)
    else:
        cells = (
            (
                each["name"],
                each["device"],
                each["rows"],
                " ".join(each["ops"]),
                each["source"] + ", opt-in" * each["opt_in"],
            )
            for each in listed
        )
        print_grid(("table", "device", "rows", "ops", "source"), cells)
    for fault in catalog.faults:
        note(f"left out: {fault}")


def describe(entry: Entry) -> dict[str, Any]:
    table = entry.table
    return {
        "name": table.name,
        "device": table.device,
        "rows": len(table.rows) + len(table.foreign_rows),
        "ops": sorted({row.op for row in table.rows}),
        "opt_in": table.opt_in,
        "source": entry.tier.name.lower(),
        "location": entry.location,
    }
