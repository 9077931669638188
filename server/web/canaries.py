"""The canaries in flight, and what promoting each would change."""

from collections.abc import Sequence
from typing import NamedTuple

from tuning_tables import TableError
from tuning_tables.diff import Comparison
from tuning_tables.review import Effect

from ..hosts import may_serve
from ..schemas import Host, RevisionInfo
from ..service import Service


class Rollout(NamedTuple):
    """A revision that only canary has, with its changes and the hosts on each side."""

    canary: RevisionInfo
    stable: RevisionInfo | None
    comparison: Comparison | None
    """The changes from stable, or None if this release cannot read one of the two revisions."""
    effects: dict[str, list[Effect]]
    """What each engine, and a direct call, would run differently."""
    on_canary: list[Host]
    on_stable: list[Host]
    elsewhere: list[Host]
    """Hosts that may use the table, and run neither revision."""


def rollout(service: Service, canary: RevisionInfo, hosts: Sequence[Host]) -> Rollout:
    stable, view = service.head(canary.device, canary.name, "stable"), service.views["canary"]
    try:
        comparison, effects = service.compare(stable, canary), service.review(stable, canary)
    except TableError:
        comparison, effects = None, {}
    devices = {
        device for device in {each for host in hosts for each in host.devices} if may_serve(view, canary, device)
    }
    found = Rollout(canary, stable, comparison, effects, [], [], [])
    sides = {stable.revision if stable else None: found.on_stable, canary.revision: found.on_canary}
    for host in hosts:
        if devices.intersection(host.devices):
            sides.get(host.revisions.get(canary.path), found.elsewhere).append(host)
    return found
