"""The server has no card, so a row is stale where a host with that device runs other versions."""

from collections.abc import Callable, Sequence

from tuning_tables import Row

from ..schemas import Host


def staleness(hosts: Sequence[Host], device: str) -> Callable[[Row], list[str]]:
    """Gives, for a row of that device, how the hosts' versions differ from its own."""
    running = [dict(each) for each in {tuple(host.versions.items()) for host in hosts if device in host.devices}]
    known: dict[tuple[tuple[str, str], ...], list[str]] = {}

    def changes(row: Row) -> list[str]:
        if (tuned := tuple(row.origin.versions.items())) not in known:
            known[tuned] = sorted({change for versions in running for change in row.origin.changes(versions)})
        return known[tuned]

    return changes
