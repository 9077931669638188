"""Hosts against tables: which tables a host uses, whether it is behind its channel, and which rows are stale on it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from tuning_tables import Row
from tuning_tables.devices import have_like_sm_counts

from .channel_view import ChannelView
from .schemas import Channel, Host, RevisionInfo

_NO_GPU = ("cpu", "meta")


def may_serve(view: ChannelView, info: RevisionInfo, device: str) -> bool:
    """Return whether a table is the device's own, or one that it borrows. A GPU of unknown limits may borrow any."""
    if info.device == device or device in _NO_GPU:
        return info.device == device
    table, limits = view.table(info), view.limits(device)
    if table is None or limits is None:
        return table is not None
    return table.limits.arch == limits.arch and have_like_sm_counts(table.limits, limits)


def mark_behind(hosts: Sequence[Host], views: Mapping[Channel, ChannelView]) -> None:
    """Fill in each host's `behind` and `graphs_behind`."""

    @cache
    def due(channel: Channel, devices: tuple[str, ...]) -> list[tuple[str, int, bool]]:
        view = views[channel]
        used = (info for info in view.listing if any(may_serve(view, info, device) for device in devices))
        return [(info.path, info.revision, info.opt_in) for info in used]

    def behind(host: Host, running: Mapping[str, int]) -> list[str]:
        """Return the tables that a host runs another revision of. It may lack an opt-in table altogether."""
        return [
            path
            for path, revision, opt_in in due(host.channel, tuple(host.devices))
            if running.get(path, revision if opt_in else None) != revision
        ]

    for host in hosts:
        host.behind = behind(host, host.revisions)
        host.graphs_behind = [] if host.graph_revisions is None else behind(host, host.graph_revisions)


def staleness(hosts: Sequence[Host], device: str) -> Callable[[Row], list[str]]:
    """Return a function that lists how the versions of a device's hosts differ from a row's own."""
    running = [dict(each) for each in {tuple(host.versions.items()) for host in hosts if device in host.devices}]
    known: dict[tuple[tuple[str, str], ...], list[str]] = {}

    def changes(row: Row) -> list[str]:
        if (tuned := tuple(row.origin.versions.items())) not in known:
            known[tuned] = sorted({change for versions in running for change in row.origin.changes(versions)})
        return known[tuned]

    return changes
