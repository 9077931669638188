"""Which tables a host uses, and whether it runs the revisions that its channel has."""

from collections.abc import Mapping, Sequence
from functools import cache

from tuning_tables.devices import have_like_sm_counts

from .schemas import Channel, Host, RevisionInfo
from .view import View

_NO_CARD = ("cpu", "meta")


def may_serve(view: View, info: RevisionInfo, device: str) -> bool:
    """Whether the table is the device's own, or one that it borrows. A card of unknown limits may borrow any."""
    if info.device == device or device in _NO_CARD:
        return info.device == device
    table, limits = view.table(info), view.limits(device)
    if table is None or limits is None:
        return table is not None
    return table.limits.arch == limits.arch and have_like_sm_counts(table.limits, limits)


def mark_behind(hosts: Sequence[Host], views: Mapping[Channel, View]) -> None:
    """Fill in `behind` and `graphs_behind`."""

    @cache
    def due(channel: Channel, devices: tuple[str, ...]) -> list[tuple[str, int, bool]]:
        view = views[channel]
        used = (info for info in view.listing if any(may_serve(view, info, device) for device in devices))
        return [(info.path, info.revision, info.opt_in) for info in used]

    def behind(host: Host, running: Mapping[str, int]) -> list[str]:
        """A host need not have an opt-in table, but an older revision of one may still be in service."""
        return [
            path
            for path, revision, opt_in in due(host.channel, tuple(host.devices))
            if running.get(path, revision if opt_in else None) != revision
        ]

    for host in hosts:
        host.behind = behind(host, host.revisions)
        host.graphs_behind = [] if host.graph_revisions is None else behind(host, host.graph_revisions)
