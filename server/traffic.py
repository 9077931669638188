"""What the active hosts have hit, missed and saved, with canary beside stable."""

from collections import defaultdict
from collections.abc import Iterable

from .schemas import Channel, Host, Traffic


def by_channel(hosts: Iterable[Host]) -> list[Traffic]:
    """Return the sums for each model, engine and kind of GPU: stable's, and then canary's."""
    groups: dict[tuple[str, str, str, Channel], list[Host]] = defaultdict(list)
    for host in hosts:
        if host.hits or host.misses:
            groups[host.model, host.engine or "", ", ".join(host.devices), host.channel].append(host)
    found = []
    for model, engine, device, channel in sorted(groups, key=lambda key: (*key[:3], key[3] != "stable")):
        group = groups[model, engine, device, channel]
        hits, misses = sum(host.hits for host in group), sum(host.misses for host in group)
        saved = sum(host.saved_seconds for host in group)
        found.append(
            Traffic(
                model=model,
                engine=engine,
                device=device,
                channel=channel,
                hosts=len(group),
                hits=hits,
                misses=misses,
                hit_rate=hits / (hits + misses),
                saved_seconds=saved,
                saved_us_per_call=1e6 * saved / (hits + misses),
            )
        )
    return found
