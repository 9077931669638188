"""Which rows are stale on the server: those whose device some host runs with other library versions."""

from collections.abc import Callable, Sequence

from tuning_tables import Row

from ..schemas import Host


def staleness(hosts: Sequence[Host], device: str) -> Callable[[Row], list[str]]:
    """Return a function that lists how the versions of a device's hosts differ from a row's own."""
    running = [dict(each) for each in {tuple(host.versions.items()) for host in hosts if device in host.devices}]
    known: dict[tuple[tuple[str, str], ...], list[str]] = {}

    def changes(row: Row) -> list[str]:
        if (tuned := tuple(row.origin.versions.items())) not in known:
            known[tuned] = sorted({change for versions in running for change in row.origin.changes(versions)})
        return known[tuned]

    return changes
