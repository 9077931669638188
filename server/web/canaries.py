"""The canaries in flight, and what promoting each would change."""

from collections.abc import Sequence
from typing import NamedTuple

from tuning_tables import Index, Match, TableError
from tuning_tables.diff import Change, Comparison
from tuning_tables.policy import keys_tried

from ..hosts import may_serve
from ..schemas import Host, RevisionInfo
from ..service import Service


class Rollout(NamedTuple):
    """A revision that only canary has, with its changes and the hosts on each side."""

    canary: RevisionInfo
    stable: RevisionInfo | None
    comparison: Comparison | None
    """The changes from stable, or None if this release cannot read one of the two revisions."""
    on_canary: list[Host]
    on_stable: list[Host]
    elsewhere: list[Host]
    """Hosts that may use the table, and run neither revision."""
    stable_index: Index
    """The index of all tables on stable, for this table's device."""

    def other_row(self, change: Change) -> Match | None:
        """Return the row on stable that would serve the start of a changed range if this table had none there."""
        changed = (self.canary.device, self.canary.name, change.key.dims)
        decisions = (self.stable_index.decide(key, change.bucket.m_min) for key in keys_tried(change.key))
        matches = (match for decision in decisions for match in decision.matches)
        return next((m for m in matches if (m.entry.table.device, m.entry.table.name, m.row.dims) != changed), None)


def in_flight(service: Service) -> list[RevisionInfo]:
    """Return the revisions that only canary has, newest first."""
    only = (info for info in service.views["canary"].listing if "stable" not in info.channels)
    return sorted(only, key=lambda info: -info.created)


def rollout(service: Service, canary: RevisionInfo, hosts: Sequence[Host]) -> Rollout:
    stable, view = service.head(canary.device, canary.name, "stable"), service.views["canary"]
    try:
        comparison = service.compare(stable, canary)
    except TableError:
        comparison = None
    devices = {
        device for device in {each for host in hosts for each in host.devices} if may_serve(view, canary, device)
    }
    found = Rollout(canary, stable, comparison, [], [], [], service.views["stable"].index(canary.device))
    sides = {stable.revision if stable else None: found.on_stable, canary.revision: found.on_canary}
    for host in hosts:
        if devices.intersection(host.devices):
            sides.get(host.revisions.get(canary.path), found.elsewhere).append(host)
    return found
